"""What the host holds of a conversation, from which a fresh sandbox can be restored."""

from __future__ import annotations

import asyncio
import contextlib

from ...config import Settings
from ...kernel import Kernel
from ...kernel.transfer import Transfer
from ...tasks import Tasks, settled
from ..losses import Failure
from ..workspace.copy import CopyReport, WorkspaceCopy
from . import variables
from .variables import SavedVariables, VariablesError

COLLECT_DELAY = 0.03  # in a quick run of cells, only the last one's checkpoint is written out
SALVAGE_TIMEOUT = 3.0


class RecoveryState:
    def __init__(self, settings: Settings, tasks: Tasks) -> None:
        self.files = WorkspaceCopy()
        self.variables: SavedVariables | None = None
        self.behind = 0  # the cells that have finished since `variables`
        self.failure: Failure | None = None  # why their changes were not saved
        self._settings = settings
        self._tasks = tasks
        self._pulling: asyncio.Task[None] | None = None
        self._mirroring: asyncio.Task[None] | None = None

    def cell_finished(self) -> None:
        self.behind += 1
        self.failure = None
        self.stop()

    def collect(self, kernel: Kernel, tag: int) -> None:
        """In the background, take the checkpoint that the kernel has just made, and the files."""
        self._pulling = self._tasks.spawn(self._pull(kernel, tag))
        self._mirroring = self._tasks.spawn(self._mirror(kernel))

    async def _pull(self, kernel: Kernel, tag: int) -> None:
        await asyncio.sleep(COLLECT_DELAY)
        try:
            self.variables, self.behind = await variables.pull(kernel, tag), 0
        except VariablesError as error:
            self.failure = error.failure

    async def _mirror(self, kernel: Kernel) -> None:
        await asyncio.sleep(COLLECT_DELAY)
        # A checkpoint is no reason to give a sandbox up, however slowly it answers.
        transfer = Transfer(kernel, self._settings.control_timeout, fatal=False)
        with contextlib.suppress(OSError):
            await self.files.update(transfer, self._settings.limits.workspace, final=False)

    async def settle(self) -> None:
        """Let a checkpoint that is on its way arrive. Its fork outlives the kernel."""
        if self._pulling:
            await settled(self._pulling, None)

    async def salvage(self, kernel: Kernel) -> CopyReport | None:
        """Take what a dead kernel has left. None means that its files were out of reach."""
        if self._mirroring:
            self._mirroring.cancel()
        report = None
        with contextlib.suppress(OSError):
            transfer = Transfer(kernel, SALVAGE_TIMEOUT)
            report = await self.files.update(transfer, self._settings.limits.workspace, final=True)
        await self.settle()
        return report

    def stop(self) -> None:
        for task in (self._pulling, self._mirroring):
            if task:
                task.cancel()
        self._pulling = self._mirroring = None
