"""Process."""

from __future__ import annotations

from collections.abc import Iterator

from ..api.process import AsyncProcess, ProcessBase
from ..api.protocols import ProcessCore
from ..arguments import SIGKILL
from ..result import Output, Result
from .portal import Portal, documented_as


@documented_as(AsyncProcess)
class Process(ProcessBase):
    """A command that runs in the background. Get one from `Session.spawn`.

    It goes on until it exits, is killed or reaches its timeout, or until its sandbox ends.
    """

    def __init__(self, core: ProcessCore, portal: Portal, owner: object) -> None:
        super().__init__(core)
        self._twin = AsyncProcess(core)
        self._portal, self._call = portal, portal.call
        self._owner = owner

    def write(self, data: bytes | str) -> None:
        self._call(lambda: self._twin.write(data))

    def close_stdin(self) -> None:
        self._call(self._twin.close_stdin)

    def outputs(self) -> Iterator[Output]:
        return self._portal.iterate(self._twin.outputs())

    def wait(self, timeout: float | None = None) -> Result:
        return self._call(lambda: self._twin.wait(timeout))

    def kill(self, signal: int = SIGKILL) -> None:
        self._call(lambda: self._twin.kill(signal))
