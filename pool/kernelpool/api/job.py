"""AsyncJob."""

from __future__ import annotations

from collections.abc import AsyncIterator

from ..limits import real_number, whole_number
from ..result import Output, Result
from .protocols import JobCore


class AsyncJob:
    """A cell that belongs to its session, and goes on whatever becomes of the program that
    submitted it. Get one from `submit`, and later from `session.job(id)`."""

    def __init__(self, core: JobCore) -> None:
        self._core = core

    def __repr__(self) -> str:
        return f"<job {self.id}>"

    @property
    def id(self) -> str:
        """What `session.job` finds it by."""
        return self._core.id

    async def done(self) -> bool:
        """Whether it has its result."""
        return await self._core.wait(0) is not None

    async def outputs(self, since: int = 0, *, follow: bool = True) -> AsyncIterator[Output]:
        """Each output as it comes, until the job ends; without `follow`, those so far.

        `since` is how many to pass over: to resume, give the number that you have had.
        """
        offset, done = whole_number("since", since, 0), False
        while not done:
            outputs, done = await self._core.read(offset, None if follow else 0)
            offset, done = offset + len(outputs), done or not follow
            for output in outputs:
                yield output

    async def result(self, timeout: float | None = None) -> Result:
        """Wait for its Result. After `timeout` seconds this raises TimeoutError, and the job goes
        on, as it does if this call is cancelled."""
        seconds = None if timeout is None else real_number("timeout", timeout, 0)
        if result := await self._core.wait(seconds):
            return result
        raise TimeoutError(f"The job {self.id} has not finished in {seconds:g} s. It goes on.")

    async def cancel(self) -> None:
        """Interrupt it, or take it out of the queue. A finished job is left as it is."""
        await self._core.cancel()
