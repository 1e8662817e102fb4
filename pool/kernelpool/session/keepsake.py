"""What the host holds of a conversation, from which a fresh sandbox can be furnished."""

from __future__ import annotations

import asyncio
import contextlib

from ..config import Settings
from ..kernel import Kernel
from ..kernel.transfer import Transfer
from ..tasks import Tasks, settled
from . import variables
from .blob import Span
from .spool import Haul, Spool
from .variables import NotMoved

COLLECT_DELAY = 0.03  # in a quick run of cells, only the last one's snapshot is written out
SALVAGE_PATIENCE = 3.0


class Keepsake:
    def __init__(self, settings: Settings, tasks: Tasks) -> None:
        self.spool = Spool()
        self.variables: Span | None = None
        self.behind = 0  # the cells that have finished since `variables`
        self.why_behind = ""
        self._settings = settings
        self._tasks = tasks
        self._pulling: asyncio.Task[None] | None = None
        self._mirroring: asyncio.Task[None] | None = None

    def cell_finished(self) -> None:
        self.behind += 1
        self.why_behind = "the sandbox ended before they were saved"
        self.stop()

    def collect(self, kernel: Kernel, tag: int) -> None:
        """In the background, take the snapshot that the kernel has just made, and the files."""
        self._pulling = self._tasks.spawn(self._pull(kernel, tag))
        self._mirroring = self._tasks.spawn(self._mirror(kernel))

    async def _pull(self, kernel: Kernel, tag: int) -> None:
        await asyncio.sleep(COLLECT_DELAY)
        try:
            self.variables, self.behind = await variables.pull(kernel, tag), 0
        except NotMoved as why:
            self.why_behind = str(why)

    async def _mirror(self, kernel: Kernel) -> None:
        await asyncio.sleep(COLLECT_DELAY)
        # A checkpoint is no reason to give a sandbox up, however slowly it answers.
        transfer = Transfer(kernel, self._settings.control_timeout, fatal=False)
        with contextlib.suppress(OSError):
            await self.spool.update(transfer, self._settings.limits.workspace, final=False)

    async def settle(self) -> None:
        """Let a snapshot that is on its way arrive. Its fork outlives the kernel."""
        if self._pulling:
            await settled(self._pulling, None)

    async def salvage(self, kernel: Kernel) -> Haul | None:
        """Take what a dead kernel has left. None means that its files were out of reach."""
        if self._mirroring:
            self._mirroring.cancel()
        haul = None
        with contextlib.suppress(OSError):
            transfer = Transfer(kernel, SALVAGE_PATIENCE)
            haul = await self.spool.update(transfer, self._settings.limits.workspace, final=True)
        await self.settle()
        return haul

    def stop(self) -> None:
        for task in (self._pulling, self._mirroring):
            if task:
                task.cancel()
        self._pulling = self._mirroring = None
