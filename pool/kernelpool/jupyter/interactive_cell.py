"""A cell whose deadline does not count the time that a person takes to answer `input()`."""

from __future__ import annotations

import asyncio
import time

from ..session.execution.cell import Cell, Halt

_RECHECK_SECONDS = 0.1


class InteractiveCell(Cell):
    """A cell can ask and then go on computing, so all its waits share one `allowance`."""

    allowance = 0.0
    interrupt_owed = False
    _asked_at: float | None = None
    _waited = 0.0
    _granted = 0.0
    _overtime: asyncio.TimerHandle | None = None

    @property
    def asking(self) -> bool:
        return self._asked_at is not None

    def start_waiting(self) -> None:
        self._asked_at = time.monotonic()

    def stop_waiting(self) -> None:
        self._waited, self._asked_at = self._waited_so_far(), None

    def finish(self) -> None:
        if self._overtime:
            self._overtime.cancel()

    def _waited_so_far(self) -> float:
        return self._waited + (0 if self._asked_at is None else time.monotonic() - self._asked_at)

    def halt(self, why: Halt = "interrupted") -> None:
        owed = min(self._waited_so_far(), self.allowance) - self._granted
        if why == "timeout" and (owed > 0 or (self.asking and self._granted < self.allowance)):
            owed = max(owed, _RECHECK_SECONDS)
            self._granted += owed
            self._overtime = asyncio.get_running_loop().call_later(owed, self.halt, why)
        else:
            super().halt(why)
