"""The sandbox that a session has now, and the move to the next one."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...config import Settings
from ...errors import BackendError, Closed, KernelPoolError, pool_closed
from ...kernel import Kernel, Message
from ...kernel.transfer import SandboxEnded
from ...tasks import Tasks, log, settled
from ...text import one_line
from ..host_tools import ToolDispatcher
from ..lifecycle import Lifecycle, State, Trigger
from ..losses import Beside, Loss, NotSaved, PendingLosses, Stopped
from ..workspace.host_copy import WorkspaceCopy
from . import variables
from .carryover import Carryover, SandboxSource
from .checkpoint import SavedState
from .state import RecoveryState
from .variables import VariablesError

_ATTEMPTS = 4
_EXTERNAL_DEATHS = ("vanished", "engine", "evicted")  # these say nothing against a checkpoint


class SandboxSlot:
    def __init__(
        self, lifecycle: Lifecycle, settings: Settings, source: SandboxSource, tasks: Tasks
    ) -> None:
        self.lifecycle = lifecycle
        self.kernel: Kernel | None = None
        self.recovery = RecoveryState(settings, tasks)
        self.losses = PendingLosses()
        self.notes: list[NotSaved] = []  # for the next result too
        self.scratch: tuple[str, ...] = ()  # the latest files that cells left in /tmp and ~
        self.is_new = False  # the session began empty, and has given no result yet
        self.draining = False  # the pool is closing, so no call begins and no sandbox starts
        self.on_salvage: Callable[[], None] = lambda: None
        self.beside: Callable[[], Beside] = Beside
        self.recovers = True  # False for a session that ends with its sandbox
        self.tools = ToolDispatcher()
        self.bound_tools: list[dict[str, Any]] = []  # those that the kernel has proxies for
        self._settings = settings
        self._source = source
        self._tasks = tasks
        self._carryover = Carryover(settings, source, tasks)
        self._loss = Loss()  # the latest, which a restore brings up to date
        self._cleared_for = ""
        self._salvaging: asyncio.Task[None] | None = None
        self._replacing: asyncio.Task[None] | None = None
        self._listener: Callable[[Message], None] | None = None

    @property
    def is_live(self) -> bool:
        return bool(self.kernel and self.kernel.alive)

    @property
    def holds_volume(self) -> bool:
        """Its files wait on a volume, so `live` starts a sandbox even while the pool is closing."""
        return self._carryover.holds_volume

    @property
    def is_busy(self) -> bool:
        return any(task and not task.done() for task in (self._salvaging, self._replacing))

    def attach(self, kernel: Kernel) -> None:
        self.lifecycle.fire(Trigger.HAS_SANDBOX)
        self.kernel, self._salvaging = kernel, None
        kernel.on_death = lambda _: self.salvage()
        kernel.tunnels.services["tools"], self.bound_tools = self.tools.serve, []
        if self._listener:
            kernel.listen(self._listener)

    def listen(self, listener: Callable[[Message], None]) -> None:
        """From now on, output between cells goes to `listener`, which is called on the loop."""
        self._listener = listener
        if self.kernel:
            self.kernel.listen(listener)

    def inherit(self, state: SavedState) -> None:
        """Have the next sandbox restored from a checkpoint. What was lost before it stays so."""
        self.recovery.files, self.recovery.variables = WorkspaceCopy(state.files), state.variables
        self._loss = Loss(
            variables="gone_earlier" if "state" in state.lost else "gone",
            files="gone_earlier" if "workspace" in state.lost else "restored",
            carried=state.notice,
        )
        if not state.variables and "state" not in state.lost:  # it had none
            self._loss.variables = "restored"
        self.losses.add(self._loss)

    def losses_once_restored(self) -> list[Loss]:
        """The pending losses, as they will be when the host's variables are in a sandbox."""
        if not (self.recovery.variables and self._loss.variables == "gone"):
            return self.losses
        hoped = replace(self._loss, variables="restored")
        hoped.behind, hoped.failure = self.recovery.behind, self.recovery.failure
        return [hoped if loss is self._loss else loss for loss in self.losses]

    def untold(self, besides: Loss | None = None) -> list[Loss]:
        """For a command or a further kernel. The main kernel's next cell reports them as well."""
        found = [loss for loss in self.losses if not loss.told]
        for loss in found:
            loss.told = True
        cause = besides and besides.cause
        return [loss for loss in found if cause is None or loss.cause is not cause]

    async def loss_of(self, kernel: Kernel) -> Loss:
        """What became of the session when this kernel ended, for what was running beside it."""
        if self.kernel is kernel:
            await settled(self.salvage(), None)
        if self.lifecycle.closed:
            return Loss(self.lifecycle.closed)
        if not self._loss.cause and self._cleared_for == "asleep":
            asleep = Closed("The session was put to sleep, and its processes ended.")
            return Loss(asleep, variables="kept", files="salvaged")
        if not self._loss.cause:
            return Loss(Closed("The session was reset."))
        loss = self._loss
        await self.finish_restore()
        return loss

    async def finish_restore(self) -> None:
        """A result may say "restored" only once it is so. If this fails, the next call tries."""
        if self.recovery.variables:
            with contextlib.suppress(KernelPoolError):
                await self.live()

    def note_scratch(self, paths: list[str]) -> None:
        self.scratch = tuple(dict.fromkeys([*paths, *self.scratch]))[:3]

    async def live(self) -> Kernel:
        """The kernel, after a replacement if one is due."""
        while True:
            self.lifecycle.check_open()
            if self.kernel and self.kernel.alive:
                return self.kernel
            await settled(replacing := self.replacement(), None)
            if not replacing.cancelled() and not self.lifecycle.closed:
                replacing.result()

    def salvage(self, stop: Stopped | None = None, reason: str | None = None) -> asyncio.Task[None]:
        """Stop the kernel and take its files, once. `stop` is the cause, unless it died first."""
        if not self._salvaging:
            if self.kernel:
                self.lifecycle.fire(Trigger.NEEDS_SANDBOX)
            self._salvaging = self._tasks.spawn(self._salvage(stop, reason))
        return self._salvaging

    async def _salvage(self, stop: Stopped | None, reason: str | None) -> None:
        if not (kernel := self.kernel):
            return
        death, recovery = await kernel.stop(), self.recovery
        if not stop or death.cause not in ("stopped", "unresponsive"):
            stop, reason = None, "oom" if death.cause in ("oom", "host_oom") else "crashed"
        loss = Loss(stop or death, scratch=self.scratch)
        loss.beside = self.beside()
        loss.files = "older" if recovery.files.count else "unreachable"
        if self.recovers:
            await self._carryover.collect(kernel, recovery, loss)
        self._loss = loss
        if recovery.behind and not recovery.variables:
            loss.variables, loss.failure = "unsaved", recovery.failure
        self.losses.add(loss)
        self._release(reason or "crashed")
        self.on_salvage()

    def replacement(self) -> asyncio.Task[None]:
        """The task that gets the next sandbox, started if it is not running."""
        self.lifecycle.check_open()
        # A kernel that has just ended has its volume until the salvage takes it.
        if self.draining and not (self.holds_volume or (self.kernel and self.kernel.volume)):
            raise pool_closed()
        if not self._replacing or self._replacing.done():
            self._replacing = self._tasks.spawn(self._replace(), awaited=True)
        return self._replacing

    def replace_ahead(self) -> None:
        """If the session needs a sandbox, get one before its next call does."""
        if self.lifecycle.state is State.REPLACING and self.recovers and not self.draining:
            self.replacement()

    def cancel_replacement(self) -> None:
        if self._replacing:
            self._replacing.cancel()

    async def stop_replacing(self) -> None:
        """Start no sandbox, and wait until the host has what it can get of one that has ended."""
        self.cancel_replacement()
        if self.kernel and not self.kernel.alive:
            await settled(self.salvage(), None)

    async def _replace(self) -> None:
        if self.kernel:
            await settled(self.salvage(), None)
        for _ in range(_ATTEMPTS):
            kernel = await self._carryover.next_sandbox()
            try:
                await self._restore(kernel)
            except (SandboxEnded, TimeoutError, VariablesError):
                self._source.retire(kernel, "crashed")  # the files are still held, for the next one
            except BaseException:
                self._source.retire(kernel, "closed")
                raise
            else:
                if not self._settings.checkpoints:
                    self.recovery = RecoveryState(self._settings, self._tasks)
                took_over = self._carryover.complete(kernel)
                self.attach(kernel)
                if took_over:
                    self.on_salvage()  # only now can the files be saved
                return
        raise BackendError("Each new sandbox died before it could be used. Check `setup`.")

    async def _restore(self, kernel: Kernel) -> None:
        recovery, loss = self.recovery, self._loss
        try:
            await self._carryover.restore(kernel, recovery, loss, self.losses)
        except (SandboxEnded, TimeoutError):
            raise
        except OSError as error:  # a smaller workspace, or they collide with what `setup` wrote
            loss.files, loss.files_error = "unrestorable", one_line(str(error))
            log.warning(
                "a session's files could not be restored: %s", one_line(str(error.strerror))
            )
            self.losses.add(loss)
        if recovery.variables:
            try:
                loss.missing = await variables.push(kernel, recovery.variables)
            except VariablesError as error:
                if not kernel.died.done() or kernel.died.result().cause not in _EXTERNAL_DEATHS:
                    recovery.variables = None
                    loss.variables, loss.failure = "unloadable", error.failure
                    log.warning(
                        "a session's variables could not be restored: %s", error.failure.reason
                    )
                    self.losses.add(loss)
                raise
            if loss.variables != "gone_earlier":
                loss.variables, loss.behind = "restored", recovery.behind
                loss.failure = recovery.failure
            self.losses.add(loss)
        recovery.behind, recovery.failure = 0, None
        if not kernel.alive:
            raise SandboxEnded

    def clear(self, reason: str) -> None:
        """Give up the sandbox, and all that was kept of earlier ones."""
        for task in (self._replacing, self._salvaging):
            if task:
                task.cancel()
        self._replacing = self._salvaging = None
        self._carryover.drop()
        self._loss, self._cleared_for = Loss(), reason
        self.losses.clear()
        self.notes.clear()
        self.recovery.stop()
        self.recovery = RecoveryState(self._settings, self._tasks)
        self._release(reason)

    def _release(self, reason: str) -> None:
        kernel, self.kernel, self.scratch = self.kernel, None, ()
        if kernel:
            self._source.retire(kernel, reason)
