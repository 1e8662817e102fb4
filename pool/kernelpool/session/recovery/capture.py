"""Takes a session's whole state: for a checkpoint, a fork or the store."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from ... import tracing
from ...config import Settings
from ...errors import KernelPoolError, LimitExceeded
from ...kernel import Kernel, Message
from ...kernel.transfer import SandboxEnded, Transfer
from ...tasks import Tasks, settled
from .. import notices
from ..execution.cell import Cell
from ..execution.queue import RequestQueue
from ..losses import Loss
from ..workspace.content import ContentWriter, CopiedFiles
from ..workspace.host_copy import CopyReport, WorkspaceCopy, in_place
from . import variables
from .checkpoint import SavedState
from .replacement import SandboxSlot
from .variables import NO_MEMORY, SavedVariables, VariablesError

# What a state is for. A workspace on disk is copied to the host only for a checkpoint.
Purpose = Literal["checkpoint", "fork", "sleep"]


class Capture:
    """`base` gives the fields of a state that are neither variables nor files."""

    def __init__(
        self,
        slot: SandboxSlot,
        queue: RequestQueue,
        base: Callable[[], SavedState],
        settings: Settings,
        tasks: Tasks,
    ) -> None:
        self.base = base
        self.store_writer: Callable[[], ContentWriter] | None = None
        self.stored_files = WorkspaceCopy()  # what the store has of a workspace on disk
        self._slot = slot
        self._queue = queue
        self._settings = settings
        self._tasks = tasks

    def fork_request(self, seconds: float) -> tuple[Cell, int]:
        tag = variables.new_tag()
        request = Message("kernelpool_request", {"op": "checkpoint", "tag": tag})
        longest_pause = min(self._settings.timeout / 4, 5)
        return Cell(request, seconds, quiet=True, channel=[tag, longest_pause]), tag

    async def fork(self, cell: Cell) -> Kernel:
        result = await cell.run(self._slot, self._settings)
        if result.error:
            raise VariablesError("fork", result.error.name)
        if not result.ok or not self._slot.kernel:
            raise VariablesError("no_answer")
        return self._slot.kernel

    async def _variables_now(self) -> SavedVariables:
        await self._slot.recovery.settle()  # a new fork would end the automatic one
        cell, tag = self.fork_request(self._settings.control_timeout)
        # A task of its own: a cancelled caller must not leave a request half done.
        forking = self._tasks.spawn(self.fork(cell), awaited=True)
        self._queue.continue_in_background(cell, forking)
        try:
            kernel = await asyncio.shield(forking)
        except asyncio.CancelledError:
            # A fork that nobody collects would go on holding memory.
            slot = self._slot
            forking.add_done_callback(lambda _: slot.kernel and slot.kernel.call("drop", tag=tag))
            raise
        return await variables.pull(kernel, tag)

    async def copy_files(self, transfer: Transfer) -> None:
        """Bring the files of `held` up to date. A disk outlives its sandbox, and needs no copy."""
        recovery = self._slot.recovery
        if not self._settings.limits.disk:
            await recovery.copy_files(transfer)
        elif self.store_writer:
            recovery.files = self.stored_files
            recovery.report = await self._into_store(transfer)

    def adopt_stored_files(self) -> None:
        """The slot has just been given the store's state, whose files no save need repeat."""
        if self._settings.limits.disk:
            self.stored_files = self._slot.recovery.files

    def forget_files(self) -> None:
        self.stored_files = WorkspaceCopy()

    async def _into_store(
        self, transfer: Transfer, *, exact: bool = False, final: bool = False
    ) -> CopyReport:
        assert self.store_writer
        room, writer = self._settings.limits.workspace, self.store_writer()
        return await self.stored_files.update(
            transfer, room, final=final, exact=exact, writer=writer
        )

    async def now(
        self, purpose: Purpose, *, insist: bool = False, last: bool = False, whole: bool = False
    ) -> SavedState:
        """From the sandbox. The caller has the turn.

        Variables that the sandbox cannot give raise VariablesError, unless the caller must
        `insist`: then those of the last automatic checkpoint serve, or none. What the host has no
        room for raises OSError, unless this is the `last` chance to save anything. If it must be
        `whole`, a file that is missed or a variable that is too large raises too.
        """
        with tracing.span("checkpoint", automatic=False) as set_attributes:
            try:
                state = await self._now(purpose, insist, last, whole)
            except SandboxEnded:  # its replacement holds what is left
                state = await self._now(purpose, insist, last, whole)
            set_attributes(bytes=state.size)
        return state

    async def _now(self, purpose: Purpose, insist: bool, last: bool, whole: bool) -> SavedState:
        slot, settings = self._slot, self._settings
        gap = Loss(variables="restored", files="restored")
        saved: SavedVariables | None
        try:
            saved = await self._variables_now()
        except VariablesError as error:
            if isinstance(error.__cause__, OSError) and not last:
                raise error.__cause__ from None
            if not insist:
                raise
            saved, gap.behind = slot.recovery.variables, slot.recovery.behind
            gap.variables, gap.failure = "restored" if saved else "unsaved", error.failure
        if whole and saved and NO_MEMORY in dict(saved.unsaved).values():
            raise VariablesError("save_memory")
        transfer = Transfer(await slot.live(), settings.control_timeout)
        room = settings.limits.workspace
        if not settings.limits.disk or purpose == "checkpoint":
            copy = WorkspaceCopy(slot.recovery.files.entries if last else None)
            gap.report = await copy.update(transfer, room, final=insist, exact=True)
            files = copy.entries
        elif purpose == "fork":
            files, gap.report = await in_place(transfer, room)
        else:
            gap.report = await self._into_store(transfer, exact=True, final=insist)
            files = self.stored_files.entries
        if gap.report.host_error and not last:
            raise gap.report.host_error
        if gap.report.missed and not transfer.kernel.alive:
            raise SandboxEnded("The sandbox ended while its files were saved.")
        if whole and not gap.report.whole:
            raise LimitExceeded("Some of its files could not be saved.")
        return self._state(saved, files, gap)

    async def to_sleep(self, *, insist: bool, last: bool) -> SavedState:
        """As `now`, but if the sandbox has ended, the host's copy serves, and none is started.

        The exception is a volume, whose files only a sandbox can read.
        """
        slot = self._slot
        if slot.kernel and not slot.is_live:
            await settled(slot.salvage(), None)
        if slot.is_live or slot.holds_volume:
            try:
                await slot.live()
                return await self.now("sleep", insist=insist, last=last, whole=not insist)
            except (OSError, KernelPoolError):
                if slot.kernel and not slot.is_live:
                    await settled(slot.salvage(), None)
                if slot.is_live or slot.lifecycle.closed or slot.holds_volume:
                    raise
        await slot.stop_replacing()
        return self.held()

    def held(self) -> SavedState:
        """From what the host holds."""
        recovery = self._slot.recovery
        gap = Loss(variables="restored", files="restored", report=recovery.report)
        gap.behind, gap.failure = recovery.behind, recovery.failure
        if recovery.behind and not recovery.variables:
            gap.variables = "unsaved"
        return self._state(recovery.variables, recovery.files.entries, gap)

    def _state(self, saved: SavedVariables | None, files: CopiedFiles, gap: Loss) -> SavedState:
        """`gap` is what this state lacks. The losses that nobody has been told of go with it."""
        slot = self._slot
        losses = [loss.still_to_tell() for loss in slot.losses_once_restored()]
        losses.append(replace(gap, scratch=slot.scratch, beside=slot.beside()))
        told = (notices.loss(loss, self._settings) for loss in losses)
        lost = (p for p in ("state", "workspace") if any(getattr(x, p) == "lost" for x in losses))
        return replace(
            self.base(),
            variables=saved,
            files=files,
            notice=" ".join(dict.fromkeys(filter(None, told))),
            lost=tuple(lost),
        )
