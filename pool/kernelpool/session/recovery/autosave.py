"""Takes checkpoints: automatically after each cell, and of the whole state on request."""

from __future__ import annotations

import asyncio
import math
from dataclasses import replace

from ...config import Settings
from ...errors import KernelPoolError
from ...kernel import Kernel, Message
from ...kernel.transfer import SandboxEnded, Transfer
from ...tasks import Tasks
from .. import notices
from ..execution.cell import Cell
from ..execution.queue import RequestQueue
from ..losses import Failure, Loss
from ..workspace.copy import WorkspaceCopy
from . import variables
from .checkpoint import SavedState
from .slot import SandboxSlot
from .variables import SavedVariables, VariablesError


class Autosave:
    """The caller of each method has the queue's turn."""

    def __init__(
        self, slot: SandboxSlot, queue: RequestQueue, settings: Settings, tasks: Tasks
    ) -> None:
        self._slot = slot
        self._queue = queue
        self._settings = settings
        self._tasks = tasks

    def cell_finished(self) -> None:
        if self._settings.checkpoints and self._slot.recovers:
            self._slot.recovery.cell_finished()
            cell, tag = self._fork_request(math.inf)
            self._queue.continue_in_background(cell, self._tasks.spawn(self._collect(cell, tag)))

    async def _collect(self, cell: Cell, tag: int) -> None:
        recovery = self._slot.recovery
        await asyncio.sleep(0)  # the cell's result leaves first
        try:
            if self._slot.is_live:
                recovery.collect(await self._fork(cell), tag)
        except VariablesError as error:
            recovery.failure = error.failure
        except KernelPoolError as error:
            recovery.failure = Failure("error", str(error))

    def _fork_request(self, seconds: float) -> tuple[Cell, int]:
        tag = variables.new_tag()
        request = Message("kernelpool_request", {"op": "checkpoint", "tag": tag})
        longest_pause = min(self._settings.timeout / 4, 5)
        return Cell(request, seconds, quiet=True, channel=[tag, longest_pause]), tag

    async def _fork(self, cell: Cell) -> Kernel:
        result = await cell.run(self._slot, self._settings)
        if result.error:
            raise VariablesError("fork", result.error.name)
        if not result.ok or not self._slot.kernel:
            raise VariablesError("no_answer")
        return self._slot.kernel

    async def _variables_now(self) -> SavedVariables:
        await self._slot.recovery.settle()  # a new fork would end the automatic one
        cell, tag = self._fork_request(self._settings.control_timeout)
        # A task of its own: a cancelled caller must not leave a request half done.
        forking = self._tasks.spawn(self._fork(cell), awaited=True)
        self._queue.continue_in_background(cell, forking)
        try:
            kernel = await asyncio.shield(forking)
        except asyncio.CancelledError:
            # A fork that nobody collects would go on holding memory.
            slot = self._slot
            forking.add_done_callback(lambda _: slot.kernel and slot.kernel.call("drop", tag=tag))
            raise
        return await variables.pull(kernel, tag)

    async def capture(self, base: SavedState, *, insist: bool) -> SavedState:
        """`base` with the variables and the files.

        If the variables cannot be saved this raises VariablesError. With `insist` it goes on, with
        those of the last automatic checkpoint or with none.
        """
        try:
            return await self._capture(base, insist)
        except SandboxEnded:  # its replacement holds what is left
            return await self._capture(base, insist)

    async def _capture(self, base: SavedState, insist: bool) -> SavedState:
        slot, settings = self._slot, self._settings
        gap = Loss(variables="restored", files="restored")  # what this checkpoint will lack
        saved: SavedVariables | None
        try:
            saved = await self._variables_now()
        except VariablesError as error:
            if not insist:
                raise
            saved, gap.behind = slot.recovery.variables, slot.recovery.behind
            gap.variables, gap.failure = "restored" if saved else "unsaved", error.failure
        files, transfer = WorkspaceCopy(), Transfer(await slot.live(), settings.control_timeout)
        gap.report = await files.update(transfer, settings.limits.workspace, final=False)
        if gap.report.missed and slot.kernel is not transfer.kernel:
            raise SandboxEnded("The sandbox ended while its files were saved.")
        losses = [*slot.losses, gap]
        return replace(
            base,
            variables=saved,
            files=files.entries,
            notice=" ".join(filter(None, (notices.loss(loss, settings) for loss in losses))),
            lost=tuple(
                part
                for part in ("state", "workspace")
                if any(getattr(loss, part) == "lost" for loss in losses)
            ),
        )
