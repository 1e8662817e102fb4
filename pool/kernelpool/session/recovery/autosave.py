"""With `checkpoints=True`: keeps the host's copy of a session, and the store's, up to date."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable

from ...config import Settings
from ...errors import Closed, KernelPoolError, StoreError
from ...kernel import Kernel
from ...kernel.transfer import SandboxEnded, Transfer
from ...limits import max_files
from ...tasks import Tasks, log
from .. import notices
from ..execution.cell import Cell
from ..execution.queue import RequestQueue
from ..losses import Failure, NotSaved
from ..workspace.host_copy import CopyReport
from .capture import Capture
from .checkpoint import SavedState
from .replacement import SandboxSlot
from .state import COLLECT_DELAY
from .variables import CRASHED, NO_MEMORY, STALLED, SavedVariables, VariablesError

REST_SECONDS = 0.25  # between two writes to the store
RETRY_SECONDS = 2.0


class Autosave:
    def __init__(
        self,
        slot: SandboxSlot,
        queue: RequestQueue,
        capture: Capture,
        lock: asyncio.Lock,
        write: Callable[[SavedState], Awaitable[None]] | None,
        settings: Settings,
        tasks: Tasks,
    ) -> None:
        self._lock = lock
        self._slot = slot
        self._queue = queue
        self._capture = capture
        self._write = write
        self._settings = settings
        self._tasks = tasks
        self._changes = self._saved = 0  # how many there have been, and how many are saved
        self._file_calls = self._file_calls_saved = 0
        self._file_calls_report: CopyReport | None = None  # of the save that covered them
        self._saving: asyncio.Task[None] | None = None
        self._reported: set[NotSaved] = set()

    @property
    def is_on(self) -> bool:
        return self._settings.checkpoints and self._slot.recovers

    @property
    def is_settled(self) -> bool:
        return not (self._slot.recovery.behind or self._saved < self._changes)

    def cell_finished(self) -> None:
        """The caller has the turn."""
        if self.is_on:
            self._slot.recovery.cell_finished()
            cell, tag = self._capture.fork_request(math.inf)
            self._queue.continue_in_background(cell, self._tasks.spawn(self._collect(cell, tag)))

    async def _collect(self, cell: Cell, tag: int) -> None:
        recovery = self._slot.recovery
        await asyncio.sleep(0)  # the cell's result leaves first
        if self._write and recovery.is_overdue:
            await recovery.settle()
        recovery.stop()
        try:
            if self._slot.is_live:
                recovery.collect(await self._capture.fork(cell), tag)
        except VariablesError as error:
            recovery.failure = error.failure
        except KernelPoolError as error:
            recovery.failure = Failure("error", str(error))
        self.changed()

    def changed(self) -> None:
        """Save soon, in the background."""
        lifecycle = self._slot.lifecycle
        if self.is_on and not (lifecycle.closed or lifecycle.asleep):
            self._changes += 1
            if not self._saving or self._saving.done():
                self._saving = self._tasks.spawn(self._keep_saving())

    async def _keep_saving(self) -> None:
        while self._saved < self._changes:
            await asyncio.sleep(COLLECT_DELAY)
            rest = REST_SECONDS if self._write else 0
            change = self._changes
            await self._slot.recovery.settle()
            try:
                async with self._lock:
                    with contextlib.suppress(SandboxEnded):  # the salvage will have the files
                        await self._copy_files(self._slot.kernel)
                    await self._store()
                self._saved = change
            except (OSError, StoreError):
                rest = RETRY_SECONDS
            except Closed:
                return
            await asyncio.sleep(rest)

    async def files_changed(self, transfer: Transfer) -> None:
        """With a store, this returns once its changes are in it."""
        if not (self.is_on and self._write):
            return self.changed()
        self._file_calls = call = self._file_calls + 1
        try:
            async with self._lock:
                if self._file_calls_saved < call:  # else a concurrent call's save has covered it
                    latest = self._file_calls
                    await self._copy_files(transfer.kernel)
                    report = self._slot.recovery.report  # now, as a salvage would clear it
                    await self._store()
                    self._file_calls_saved, self._file_calls_report = latest, report
                report = self._file_calls_report
                if report and set(report.missed) & set(transfer.changed):
                    raise report.host_error or SandboxEnded("The file changed as it was saved.")
        except BaseException:
            self.changed()
            raise

    async def restored(self) -> None:
        """The session began with another's files. On disk, it lets go of where they came from."""
        if self._settings.limits.disk:
            self._slot.recovery.files = self._capture.stored_files
            if self.is_on:
                await self._copy_files(self._slot.kernel)

    async def _store(self) -> None:
        try:
            if self._write:
                await self._write(self._capture.held())
        except StoreError as error:
            self.report_failures(error)
            raise
        self.report_failures()

    async def _copy_files(self, kernel: Kernel | None) -> None:
        if not (kernel and kernel.alive):
            raise SandboxEnded("The sandbox ended before its files were saved.")
        # A checkpoint is no reason to give a sandbox up, however slowly it answers.
        transfer = Transfer(kernel, self._settings.control_timeout, fatal=False)
        try:
            await self._capture.copy_files(transfer)
        except StoreError as error:
            self.report_failures(error)
            raise

    def report_failures(
        self, error: StoreError | None = None, saved: SavedVariables | None = None
    ) -> None:
        """Each goes to the next result and to the log once, for as long as it lasts."""
        recovery, found = self._slot.recovery, set()
        if error:
            found.add(NotSaved("store", error.why))
        if recovery.report and recovery.report.host_error:
            found.add(NotSaved("files", str(recovery.report.host_error.strerror)))
        if recovery.report and recovery.report.unlisted:
            most = max_files(self._settings.limits)
            found.add(NotSaved("files", f"over {most:,} files, or too long a path"))
        if recovery.failure and recovery.behind and self._slot.is_live:
            found.add(NotSaved("variables", notices.failure(recovery.failure)))
        saved = saved or recovery.variables
        unsaved = saved.unsaved if saved else ()
        # Not what has no pickle at all: most analyses leave a closed file or a generator about.
        worth_telling = (pair for pair in unsaved if pair[1] in (NO_MEMORY, CRASHED, STALLED))
        found |= {NotSaved("variable", why, name) for name, why in worth_telling}
        for each in sorted(found - self._reported):
            self._slot.notes.append(each)
            why = error if each.what == "store" else each.why  # never the user's name for a thing
            log.warning("a checkpoint is incomplete (%s): %s", each.what, why)
        self._slot.notes[:] = [
            note for note in self._slot.notes if note in found or note not in self._reported
        ]
        self._reported = found

    def stop(self) -> None:
        if self._saving:
            self._saving.cancel()
        self._saving, self._saved, self._reported = None, self._changes, set()
