"""The small values that calls return."""

from __future__ import annotations

from dataclasses import dataclass, field
from dataclasses import fields as fields_of
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class FileInfo:
    """A file or a folder in the workspace.

    Attributes:
        path: Relative to `/workspace`.
        size: In bytes, and 0 for a folder.
        is_dir: Whether it is a folder.
    """

    path: str
    size: int
    is_dir: bool = False


@dataclass(frozen=True)
class Variable:
    """A variable in a session's main kernel.

    Attributes:
        name: Its name.
        type: The name of its value's type.
        summary: A short description of its value.
    """

    name: str
    type: str
    summary: str


@dataclass(frozen=True)
class Usage:
    """What the whole sandbox used while a cell ran, child processes included.

    Attributes:
        cpu_seconds: The CPU time.
        peak_memory: The most bytes that counted against the memory limit.
    """

    cpu_seconds: float = 0.0
    peak_memory: int = 0


@dataclass(frozen=True)
class ProfileStats:
    """One profile's part of the pool's counts.

    Attributes:
        warm: Sandboxes that are ready.
        starting: Sandboxes that are starting.
        leased: Sessions that are awake.
        waiting: Callers who wait for a slot or a sandbox.
        memory_limit: The limit of each sandbox, in bytes.
        snapshot: `"on"`, or `"off: "` and the reason.
    """

    warm: int
    starting: int
    leased: int
    waiting: int
    memory_limit: int
    snapshot: str


@dataclass(frozen=True)
class ContextInfo:
    """A further kernel of a session, and the folder in which it starts."""

    id: str
    language: str
    cwd: str


@dataclass(frozen=True)
class Stats:
    """The pool at one moment. The totals count from when it opened.

    Attributes:
        backend: The backend in use, such as `"docker"`.
        warm: Sandboxes that are ready.
        starting: Sandboxes that are starting.
        leased: Sessions that are awake.
        waiting: Callers who wait for a slot or a sandbox.
        max_sessions: The number of slots.
        leases: The total of leases.
        cells: The total of cells.
        started: The total of sandboxes started.
        destroyed: The total of sandboxes destroyed.
        ends: The destroyed sandboxes, by reason.
        start_failures: The total of starts that failed.
        last_failure: The cause of the latest of them, or `None`.
        snapshot: For the default profile, `"on"`, or `"off: "` and the reason.
        max_memory: The bytes that all leases' memory limits may add up to.
        profiles: The counts of each profile, by name.
    """

    backend: str
    warm: int
    starting: int
    leased: int
    waiting: int
    max_sessions: int
    leases: int
    cells: int
    started: int
    destroyed: int
    ends: dict[str, int]
    start_failures: int
    last_failure: str | None
    snapshot: str = "off"
    max_memory: int = 0
    profiles: dict[str, ProfileStats] = field(default_factory=dict)


def record_of(kind: type[T], fields: dict[str, Any]) -> T:
    """Fields that a newer version adds are passed over."""
    names = (each.name for each in fields_of(kind))  # type: ignore[arg-type]
    return kind(**{name: fields[name] for name in names if name in fields})
