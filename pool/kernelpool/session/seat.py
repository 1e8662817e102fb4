"""The sandbox that a conversation has now, and the move to the next one."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, Protocol

from ..config import Settings
from ..errors import BackendError, Closed
from ..kernel import Kernel, Message
from ..kernel.transfer import SandboxEnded, Transfer
from ..tasks import Tasks, settled
from ..text import one_line
from . import notices, variables
from .checkpoint import State
from .keepsake import Keepsake
from .notices import Loss
from .spool import Spool
from .tools import ToolDesk
from .variables import NotMoved

_ATTEMPTS = 4
_NOT_ITS_FAULT = ("vanished", "engine", "evicted")  # deaths that say nothing against a checkpoint


class Supply(Protocol):
    """Where a session gets sandboxes, and gives them up."""

    async def take(self, urgent: bool = False) -> Kernel:
        """A kernel that has served nobody. A replacement is urgent: it goes before new leases."""

    def retire(self, kernel: Kernel, reason: str) -> None:
        """Destroy it, in the background."""


class Seat:
    def __init__(self, settings: Settings, supply: Supply, tasks: Tasks) -> None:
        self.kernel: Kernel | None = None
        self.keepsake = Keepsake(settings, tasks)
        self.untold: list[Loss] = []  # what the next result has to say
        self.carry_files = True
        self.desk = ToolDesk()
        self.bound_tools: list[dict[str, Any]] = []  # what the kernel has stand-ins for
        self.wake: Callable[[], Awaitable[None]] | None = None  # set while the session sleeps
        self._settings = settings
        self._supply = supply
        self._tasks = tasks
        self._pending: Loss | None = None  # to be retold once the variables are back
        self._burial: asyncio.Task[None] | None = None
        self._renewal: asyncio.Task[None] | None = None
        self._listener: Callable[[Message], None] | None = None
        self._closed: Closed | None = None

    @property
    def why_closed(self) -> str:
        return str(self._closed or "The sandbox was given up.")

    @property
    def is_moving(self) -> bool:
        return any(task and not task.done() for task in (self._burial, self._renewal))

    def occupy(self, kernel: Kernel) -> None:
        self.kernel, self._burial = kernel, None
        kernel.on_death = lambda _: self.bury()
        kernel.tunnels.services["tools"], self.bound_tools = self.desk.serve, []
        if self._listener:
            kernel.listen(self._listener)

    def listen(self, listener: Callable[[Message], None]) -> None:
        self._listener = listener
        if self.kernel:
            self.kernel.listen(listener)

    def tell(self, loss: Loss) -> None:
        # Cells that nobody waits for could pile these up; the first and the last tell the story.
        self.untold = [*self.untold[:1], loss]

    def inherit(self, state: State) -> None:
        """Have the next sandbox furnished from a checkpoint."""
        self.keepsake.spool, self.keepsake.variables = Spool(state.files), state.variables
        self._pending = notices.inherited(state)
        self.tell(self._pending)

    async def live(self) -> Kernel:
        """The kernel, after a replacement if one is due."""
        for _ in range(_ATTEMPTS + 1):
            if self._closed:
                raise Closed(str(self._closed), self._closed.reason)
            if self.kernel and self.kernel.alive:
                return self.kernel
            renewal = self.renew()
            await settled(renewal, None)
            if not renewal.cancelled() and not self._closed and (error := renewal.exception()):
                raise error
        raise BackendError("Each new sandbox died before it could be used. Check `setup`.")

    def bury(self, why: Loss | None = None, reason: str | None = None) -> asyncio.Task[None]:
        """Stop the kernel and take its files, once. `why` stands in if the host stopped it."""
        if not self._burial:
            self._burial = self._tasks.spawn(self._bury(why, reason))
        return self._burial

    async def _bury(self, why: Loss | None, reason: str | None) -> None:
        if not (kernel := self.kernel):
            return
        death = await kernel.stop()
        if not why or death.cause not in ("stopped", "unresponsive"):
            what, advice = notices.cause(death, self._settings.limits, in_cell=not death.idle)
            why = Loss(what, advice=advice)
            reason = "oom" if death.cause in ("oom", "host_oom") else "crashed"
        keepsake = self.keepsake
        haul = await keepsake.salvage(kernel) if self.carry_files else None
        self._pending = notices.with_files(why, haul, keepsake.spool.files)
        if self._settings.checkpoints and keepsake.behind and not keepsake.variables:
            self._pending = replace(self._pending, variables=notices.unsaved(keepsake.why_behind))
        self.tell(self._pending)
        self._release(reason or "crashed")

    def renew(self) -> asyncio.Task[None]:
        if not self._renewal or self._renewal.done():
            self._renewal = self._tasks.spawn(self._renew())
        return self._renewal

    async def _renew(self) -> None:
        if self.kernel:
            await settled(self.bury(), None)
        if self.wake:
            await self.wake()
        kernel = await self._supply.take(urgent=True)
        try:
            await self._furnish(kernel)
        except (SandboxEnded, TimeoutError, NotMoved):
            self._supply.retire(kernel, "crashed")  # the files are still held, for the next one
        except BaseException:
            self._supply.retire(kernel, "closed")
            raise
        else:
            if not self._settings.checkpoints:
                self.keepsake = Keepsake(self._settings, self._tasks)
            self.occupy(kernel)

    async def _furnish(self, kernel: Kernel) -> None:
        keepsake = self.keepsake
        try:
            await keepsake.spool.pour(Transfer(kernel, self._settings.control_timeout))
        except (SandboxEnded, TimeoutError):
            raise
        except OSError as error:  # a smaller workspace, or they collide with what `setup` wrote
            files = f"not all files could be put back ({one_line(str(error))})"
            self._retell(files=files, workspace="lost")
        if not keepsake.variables:
            return
        try:
            lost = await variables.push(kernel, keepsake.variables)
        except NotMoved as why:
            if not kernel.died.done() or kernel.died.result().cause not in _NOT_ITS_FAULT:
                keepsake.variables = None
                self._retell(variables=notices.unloaded(str(why)))
            raise
        back = notices.restored(keepsake.behind, keepsake.why_behind)
        if not self._pending or self._pending.variables:  # else they were gone before it was taken
            self._retell(variables=back, state="restored")
        self._retell(missing=notices.missing(lost))
        keepsake.behind = 0

    def _retell(self, **changes: str) -> None:
        earlier = self._pending or Loss("")
        self._pending = replace(earlier, **changes)  # type: ignore[arg-type]
        self.untold = [loss for loss in self.untold if loss is not earlier]
        self.tell(self._pending)

    def clear(self, reason: str) -> None:
        """Give up the sandbox and all that was kept of earlier ones."""
        for task in (self._renewal, self._burial):
            if task:
                task.cancel()
        self._renewal = self._burial = self._pending = None
        self.untold = []
        self.keepsake.stop()
        self.keepsake = Keepsake(self._settings, self._tasks)
        self._release(reason)

    def close(self, closed: Closed) -> None:
        self._closed = closed
        self.clear(closed.reason)

    def _release(self, reason: str) -> None:
        kernel, self.kernel = self.kernel, None
        if kernel:
            self._supply.retire(kernel, reason)
