"""AsyncJob."""

from __future__ import annotations

from collections.abc import AsyncIterator

from ..limits import real_number, whole_number
from ..result import Output, Result
from .protocols import JobCore


class AsyncJob:
    """A cell that belongs to its session, so it goes on if the program that submitted it ends.

    Get one from `session.submit`, and later from `session.job(id)`.
    """

    def __init__(self, core: JobCore) -> None:
        self._core = core

    def __repr__(self) -> str:
        return f"<job {self.id}>"

    @property
    def id(self) -> str:
        """The id that `session.job` takes."""
        return self._core.id

    async def done(self) -> bool:
        """Return whether it has finished, without waiting."""
        return await self._core.wait(0) is not None

    async def outputs(self, since: int = 0, *, follow: bool = True) -> AsyncIterator[Output]:
        """Yield each output as it comes, until the job ends. With `follow=False`, those so far.

        To resume after a break, give as `since` the number of outputs that you already have.
        """
        offset, done = whole_number("since", since, 0), False
        while not done:
            outputs, done = await self._core.read(offset, None if follow else 0)
            offset, done = offset + len(outputs), done or not follow
            for output in outputs:
                yield output

    async def result(self, timeout: float | None = None) -> Result:
        """Wait for the result. After `timeout` seconds, raise `TimeoutError`.

        The job goes on after that error, and also if this call is cancelled.
        """
        seconds = None if timeout is None else real_number("timeout", timeout, 0)
        if result := await self._core.wait(seconds):
            return result
        raise TimeoutError(f"The job {self.id} has not finished in {seconds:g} s. It goes on.")

    async def cancel(self) -> None:
        """Interrupt it, or take it out of the queue. A finished job is left as it is."""
        await self._core.cancel()
