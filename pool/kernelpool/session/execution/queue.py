"""One request at a time to a session's kernel, in order."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

from ...config import Settings
from ...tasks import settled
from .cell import Cell


class RequestQueue:
    def __init__(self, settings: Settings) -> None:
        self.current: Cell | None = None  # the caller's cell that has the turn
        self._overdue_seconds = max(settings.timeout, settings.control_timeout)
        self._lock = asyncio.Lock()
        self._callers = 0
        self._background: tuple[Cell | None, asyncio.Task[Any]] | None = None

    @property
    def has_waiters(self) -> bool:
        return self._callers > 1

    @contextlib.asynccontextmanager
    async def turn(self, cell: Cell | None = None) -> AsyncIterator[None]:
        self._callers += 1
        try:
            async with self._lock:
                self.current = cell
                try:
                    if self._background:
                        await self._finish(*self._background)
                    yield
                finally:
                    self.current = None
        finally:
            self._callers -= 1

    def continue_in_background(self, cell: Cell | None, task: asyncio.Task[Any]) -> None:
        """The next turn begins only when this work, which outlasts its own turn, has ended."""
        self._background = (cell, task)

    async def _finish(self, cell: Cell | None, task: asyncio.Task[Any]) -> None:
        # It needs no deadline of its own, as a kernel that is busy between cells harms nobody.
        # One that keeps a caller waiting would have overrun that caller's cell as well.
        if not await settled(task, self._overdue_seconds):
            if cell:
                cell.halt("timeout")
            await settled(task, None)
        self._background = None
