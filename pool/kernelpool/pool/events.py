"""What happens in a pool, for the service's metrics and logs. It holds no code and no output."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from ..records import Usage
from ..session import LocalSession
from ..tasks import log


class Event(NamedTuple):
    kind: Literal["lease", "cell", "lease_end", "sandbox_end"]
    session: LocalSession | None
    detail: str = ""  # a cell's status, or the reason for an end; a lease that sleeps ends "asleep"
    seconds: float = 0.0  # how long a lease was waited for, or a cell ran
    usage: Usage = Usage()  # a cell's


class Observers(list[Callable[[Event], None]]):
    def emit(self, event: Event) -> None:
        for observer in self:
            try:
                observer(event)
            except Exception:
                log.exception("an observer of the pool failed")
