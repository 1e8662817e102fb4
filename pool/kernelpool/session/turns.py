"""One request at a time to a session's kernel, in order, with the checkpoints between them."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from typing import Any

from ..config import Settings
from ..errors import Closed, KernelPoolError
from ..kernel import Kernel, Message
from ..result import Result
from ..tasks import Tasks, settled
from . import variables
from .cell import Cell
from .seat import Seat
from .variables import NotMoved


class Turns:
    def __init__(self, seat: Seat, settings: Settings, tasks: Tasks) -> None:
        self.current: Cell | None = None
        self._seat = seat
        self._settings = settings
        self._tasks = tasks
        self._lock = asyncio.Lock()
        self._forking: tuple[Cell, asyncio.Task[Any]] | None = None  # the next turn waits for it
        self._dismissed = False

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        async with self._lock:
            if self._forking:
                await self._await_fork(*self._forking)
            yield

    def dismiss(self) -> None:
        """Interrupt the running cell, and begin no other: the pool is closing."""
        self._dismissed = True
        if self.current and not self.current.quiet:
            self.current.halt()

    async def _await_fork(self, cell: Cell, task: asyncio.Task[Any]) -> None:
        # An automatic one has no deadline, as a kernel that is busy between cells harms nobody.
        # One that keeps a caller waiting would have overrun that caller's cell as well.
        if not await settled(task, max(self._settings.timeout, self._settings.control_timeout)):
            cell.halt("timeout")
            await settled(task, None)
        self._forking = None

    async def perform(self, cell: Cell) -> Result:
        async with self.take():
            if self._dismissed:
                raise Closed("The pool was closed.", "pool_closed")
            result = await self._run(cell)
            wanted = self._settings.checkpoints and self._seat.carry_files
            if wanted and cell.is_code and cell.reply is not None:
                self._seat.keepsake.cell_finished()
                snapshot, tag = self._snapshot_request(math.inf)
                self._forking = (snapshot, self._tasks.spawn(self._keep(snapshot, tag)))
        return result

    async def _run(self, cell: Cell) -> Result:
        self.current = cell
        try:
            return await cell.run(self._seat, self._settings)
        finally:
            self.current = None

    def _snapshot_request(self, seconds: float) -> tuple[Cell, int]:
        tag = variables.new_tag()
        request = Message("kernelpool_request", {"op": "checkpoint", "tag": tag})
        longest_pause = min(self._settings.timeout / 4, 5)
        return Cell(request, seconds, quiet=True, channel=[tag, longest_pause]), tag

    async def _fork(self, cell: Cell) -> Kernel:
        result = await self._run(cell)
        if result.error:
            raise NotMoved(f"the kernel could not fork ({result.error.name})")
        if not result.ok or not self._seat.kernel:
            raise NotMoved("the kernel did not answer")
        return self._seat.kernel

    async def _keep(self, cell: Cell, tag: int) -> None:
        keepsake = self._seat.keepsake
        await asyncio.sleep(0)  # the cell's result leaves first
        try:
            if self._seat.kernel and self._seat.kernel.alive:
                keepsake.collect(await self._fork(cell), tag)
        except (NotMoved, KernelPoolError) as why:
            keepsake.why_behind = str(why)

    async def snapshot(self) -> tuple[Kernel, int]:
        """Have the kernel fork for a checkpoint. The caller has the turn."""
        await self._seat.keepsake.settle()  # a new snapshot would end the automatic one
        cell, tag = self._snapshot_request(self._settings.control_timeout)
        # A task of its own: a cancelled caller must not leave a request half attended.
        forking = self._tasks.spawn(self._fork(cell))
        self._forking = (cell, forking)
        try:
            return await asyncio.shield(forking), tag
        except asyncio.CancelledError:
            forking.add_done_callback(lambda _: self._drop(tag))
            raise

    def _drop(self, tag: int) -> None:
        """A fork that nobody collects would go on holding memory."""
        if self._seat.kernel:
            self._seat.kernel.call("drop", tag=tag)
