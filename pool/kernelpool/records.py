"""The small values that calls return."""

from __future__ import annotations

from dataclasses import dataclass, field
from dataclasses import fields as fields_of
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class FileInfo:
    """A file or a folder, by its path from /workspace."""

    path: str
    size: int
    is_dir: bool = False


@dataclass(frozen=True)
class Variable:
    """A name that a cell has bound, with its type's name and a short summary of its value."""

    name: str
    type: str
    summary: str


@dataclass(frozen=True)
class Usage:
    """What the whole sandbox used while a cell ran. The memory is in bytes."""

    cpu_seconds: float = 0.0
    peak_memory: int = 0


@dataclass(frozen=True)
class ProfileStats:
    """One profile's part of the pool's counts."""

    warm: int
    starting: int
    leased: int
    waiting: int
    memory_limit: int  # of each sandbox, in bytes
    snapshot: str


@dataclass(frozen=True)
class ContextInfo:
    """A further kernel of a session, and the folder in which it starts."""

    id: str
    language: str
    cwd: str


@dataclass(frozen=True)
class Stats:
    """The pool at one moment. The totals count from when it opened."""

    backend: str
    warm: int  # sandboxes that are ready
    starting: int
    leased: int
    waiting: int  # callers in the queue for a session
    max_sessions: int
    leases: int
    cells: int
    started: int
    destroyed: int
    ends: dict[str, int]  # destroyed sandboxes, by reason
    start_failures: int
    last_failure: str | None
    snapshot: str = "off"  # "on", or "off: " and the reason; of the default profile
    max_memory: int = 0  # the bytes that all leases' memory limits may add up to
    profiles: dict[str, ProfileStats] = field(default_factory=dict)


def record_of(kind: type[T], fields: dict[str, Any]) -> T:
    """Fields that a newer version adds are passed over."""
    names = (each.name for each in fields_of(kind))  # type: ignore[arg-type]
    return kind(**{name: fields[name] for name in names if name in fields})
