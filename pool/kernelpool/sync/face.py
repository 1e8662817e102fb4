"""What the blocking faces of a local and of a remote pool share."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ..session import AsyncSession
from .portal import Portal
from .session import Session

if TYPE_CHECKING:
    from typing_extensions import Self


class _Core(Protocol):
    async def _open(self) -> object: ...
    async def get(self, key: str) -> AsyncSession | None: ...
    async def sessions(self) -> list[AsyncSession]: ...
    async def describe(self) -> str: ...
    async def close(self) -> None: ...


class PoolFace:
    """Opens `core` on a loop of its own. `after` is called once it has closed."""

    _session_type = Session

    def __init__(self, core: _Core, after: Callable[[], None] = lambda: None) -> None:
        self._shared = core
        self._portal = portal = Portal()
        self._faces: weakref.WeakValueDictionary[AsyncSession, Session]
        self._faces, self._faces_lock = weakref.WeakValueDictionary(), threading.Lock()

        def close() -> None:
            portal.stop(core.close)
            after()

        self._close = close
        weakref.finalize(self, close)  # at exit, too
        try:
            portal.call(core._open)
        except BaseException:
            close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _face(self, core: AsyncSession) -> Session:
        with self._faces_lock:
            return self._faces.setdefault(core, self._session_type(core, self._portal, self._face))

    def get(self, key: str) -> Session | None:
        """The key's session, if it has one. This never creates one."""
        core = self._portal.call(lambda: self._shared.get(key))
        return self._face(core) if core else None

    def sessions(self) -> list[Session]:
        """The sessions that hold a place. Over HTTP, those of this token."""
        return [self._face(core) for core in self._portal.call(self._shared.sessions)]

    def describe(self) -> str:
        """The sandboxes, for a tool's description: limits, packages, what lasts, no network."""
        return self._portal.call(self._shared.describe)

    def close(self) -> None:
        """End every lease, and wait until every sandbox is gone.

        Over HTTP, hang up: this client's leases with no key end, and keyed ones stay.
        """
        self._close()
