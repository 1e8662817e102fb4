"""What the host holds of a conversation, from which a fresh sandbox can be restored."""

from __future__ import annotations

import asyncio
import contextlib

from ... import tracing
from ...config import Settings
from ...kernel import Kernel
from ...kernel.transfer import Transfer
from ...tasks import Tasks, log, settled
from ..losses import Failure
from ..workspace.host_copy import CopyReport, WorkspaceCopy
from . import variables
from .variables import SavedVariables, VariablesError

COLLECT_DELAY = 0.03  # in a quick run of cells, only the last one's checkpoint is written out
OVERDUE_SECONDS = 0.5
SALVAGE_TIMEOUT = 3.0


class RecoveryState:
    def __init__(self, settings: Settings, tasks: Tasks) -> None:
        self.files = WorkspaceCopy()
        self.report: CopyReport | None = None  # of the last update of `files`
        self.variables: SavedVariables | None = None
        self.behind = 0  # the cells that have finished since `variables`
        self.failure: Failure | None = None  # why their changes were not saved
        self._settings = settings
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._pulling: asyncio.Task[None] | None = None
        self._pull_seconds = 0.0
        self._due_at: float | None = None

    def cell_finished(self) -> None:
        self.behind += 1
        self._due_at = self._due_at or self._next_due()

    def _next_due(self) -> float:
        # Waiting for a large state may take a fifth of a busy session's time, and no more.
        return self._loop.time() + max(OVERDUE_SECONDS, 4 * self._pull_seconds)

    @property
    def is_overdue(self) -> bool:
        """Each cell's checkpoint has been overtaken by the next one's for too long."""
        return self._due_at is not None and self._loop.time() > self._due_at

    def collect(self, kernel: Kernel, tag: int) -> None:
        """In the background, take the checkpoint that the kernel has just made."""
        self._pulling = self._tasks.spawn(self._pull(kernel, tag, self.behind))

    async def _pull(self, kernel: Kernel, tag: int, cells: int) -> None:
        await asyncio.sleep(COLLECT_DELAY)
        started = self._loop.time()
        try:
            with tracing.span("checkpoint", automatic=True) as set_attributes:
                self.variables = await variables.pull(kernel, tag)
                set_attributes(bytes=self.variables.size)
            self.behind, self.failure = self.behind - cells, None
        except VariablesError as error:
            self.failure = error.failure
        self._pull_seconds = self._loop.time() - started
        self._due_at = self._next_due() if self.behind else None

    async def settle(self) -> None:
        """Let a checkpoint that is on its way arrive. Its fork outlives the kernel."""
        if self._pulling:
            await settled(self._pulling, None)

    def stop(self) -> None:
        if self._pulling:
            self._pulling.cancel()

    async def copy_files(self, transfer: Transfer, *, final: bool = False) -> CopyReport:
        room = self._settings.limits.workspace
        self.report = await self.files.update(transfer, room, final=final)
        return self.report

    async def salvage(self, kernel: Kernel) -> CopyReport | None:
        """Take what a dead kernel has left. None means that its files were out of reach."""
        report = None
        with contextlib.suppress(OSError):
            report = await self.copy_files(Transfer(kernel, SALVAGE_TIMEOUT), final=True)
            if report.host_error:
                log.error("files of a sandbox that ended were lost: %s", report.host_error)
        return report
