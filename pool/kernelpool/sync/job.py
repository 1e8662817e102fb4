"""Job."""

from __future__ import annotations

from collections.abc import Iterator

from ..api.job import AsyncJob
from ..result import Output, Result
from .portal import Portal, documented_as


@documented_as(AsyncJob)
class Job:
    """A cell that belongs to its session, so it goes on if the program that submitted it ends.

    Get one from `session.submit`, and later from `session.job(id)`.
    """

    def __init__(self, core: AsyncJob, portal: Portal, owner: object) -> None:
        self._core = core
        self._portal = portal
        self._owner = owner  # a pool closes when nothing refers to it

    def __repr__(self) -> str:
        return repr(self._core)

    @property
    def id(self) -> str:
        return self._core.id

    def done(self) -> bool:
        return self._portal.call(self._core.done)

    def outputs(self, since: int = 0, *, follow: bool = True) -> Iterator[Output]:
        return self._portal.iterate(self._core.outputs(since, follow=follow))

    def result(self, timeout: float | None = None) -> Result:
        return self._portal.call(lambda: self._core.result(timeout))

    def cancel(self) -> None:
        self._portal.call(self._core.cancel)
