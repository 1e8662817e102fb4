"""Finds what belongs to a live session by an id that only its tenant may use."""

from __future__ import annotations

from typing import Generic, TypeVar

from ..session import LocalSession

T = TypeVar("T")


class Registry(Generic[T]):
    """An entry goes when its session closes."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], T] = {}

    def add(self, tenant_id: str, id: str, session: LocalSession, entry: T) -> None:
        if not session.closed:
            self._entries[tenant_id, id] = entry
            session.on_close.append(lambda: self._entries.pop((tenant_id, id)))

    def get(self, tenant_id: str, id: str) -> T | None:
        return self._entries.get((tenant_id, id))

    def of(self, tenant_id: str) -> list[T]:
        return [entry for (owner, _), entry in self._entries.items() if owner == tenant_id]
