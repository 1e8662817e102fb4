"""AsyncProcess."""

from __future__ import annotations

import errno
from collections.abc import AsyncIterator

from ..arguments import SIGKILL, check_input, check_signal
from ..limits import real_number
from ..result import Output, Result
from .protocols import ProcessCore


class ProcessBase:
    def __init__(self, core: ProcessCore) -> None:
        self._core = core

    def __repr__(self) -> str:
        return f"<process {self.pid} {self.command!r:.60}>"

    @property
    def id(self) -> str:
        """Its id in the service's routes."""
        return self._core.id

    @property
    def pid(self) -> int:
        """Its process id in the sandbox."""
        return self._core.pid

    @property
    def command(self) -> str:
        """The command, as a shell line."""
        return self._core.command


class AsyncProcess(ProcessBase):
    """A command that runs in the background. Get one from `AsyncSession.spawn`.

    It goes on until it exits, is killed or reaches its timeout, or until its sandbox ends.
    """

    async def write(self, data: bytes | str) -> None:
        """Send data to its standard input.

        Raises:
            BrokenPipeError: Nothing reads the input any more.
            TimeoutError: It read nothing for the pool's `timeout`. Up to 512 KiB of the data may
                still reach it.
        """
        await self._core.write(check_input("data", data))

    async def close_stdin(self) -> None:
        """End its standard input."""
        await self._core.close_stdin()

    async def outputs(self) -> AsyncIterator[Output]:
        """Yield what it has printed and goes on to print, as nbformat's streams, until it ends.

        Any number of readers may do so, at up to 16 MiB a second. The latest `limits.output` is
        kept, and at least 1 MiB. A reader who falls further behind is told how much was cut.
        """
        offset, more = 0, True
        while more:
            outputs, offset, more = await self._core.read(offset)
            for output in outputs:
                yield output

    async def wait(self, timeout: float | None = None) -> Result:
        """Wait for the result. After `timeout` seconds, raise `TimeoutError` and let it run."""
        seconds = None if timeout is None else real_number("timeout", timeout, 0)
        if not (result := await self._core.wait(seconds)):
            raise TimeoutError(errno.ETIMEDOUT, f"The command still runs after {seconds:g} s")
        return result

    async def kill(self, signal: int = SIGKILL) -> None:
        """Kill it and all its descendants, and wait. Any other signal goes to its process group."""
        await self._core.kill(check_signal(signal))
