"""The sandbox that a conversation has now, and the move to the next when that one dies."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Protocol

from ..config import Settings
from ..errors import BackendError, Closed
from ..kernel import Kernel, Message
from ..kernel.transfer import SandboxEnded, Transfer
from ..result import Fate
from ..tasks import Tasks, settled
from ..text import one_line
from . import notices
from .notices import Loss
from .spool import Haul, Spool

SALVAGE_PATIENCE = 3.0
_ATTEMPTS = 3


class Supply(Protocol):
    """Where a session gets sandboxes, and gives them up."""

    async def take(self, urgent: bool = False) -> Kernel:
        """A kernel that has served nobody. A replacement is urgent: it goes before new leases."""

    def retire(self, kernel: Kernel, reason: str) -> None:
        """Destroy it, in the background."""


class Seat:
    def __init__(self, kernel: Kernel, settings: Settings, supply: Supply, tasks: Tasks) -> None:
        self.kernel: Kernel | None = None
        self.untold: list[Loss] = []  # what the next result has to say
        self.carry_files = True
        self._settings = settings
        self._supply = supply
        self._tasks = tasks
        self._spool: Spool | None = None
        self._burial: asyncio.Task[None] | None = None
        self._renewal: asyncio.Task[None] | None = None
        self._listener: Callable[[Message], None] | None = None
        self._closed: Closed | None = None
        self._occupy(kernel)

    def _occupy(self, kernel: Kernel) -> None:
        self.kernel, self._burial = kernel, None
        kernel.on_death = lambda _: self.bury()
        if self._listener:
            kernel.listen(self._listener)

    def listen(self, listener: Callable[[Message], None]) -> None:
        self._listener = listener
        if self.kernel:
            self.kernel.listen(listener)

    @property
    def why_closed(self) -> str:
        return str(self._closed or "The sandbox was given up.")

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
        haul = await self._salvage(kernel) if self.carry_files else None
        workspace: Fate = "kept" if haul and haul.whole else "lost"
        self.tell(Loss(why.what, notices.survivors(haul), why.advice, "lost", workspace))
        self._release(reason or "crashed")

    def tell(self, loss: Loss) -> None:
        # Cells that nobody waits for could pile these up; the first and the last tell the story.
        self.untold = [*self.untold[:1], loss]

    async def _salvage(self, kernel: Kernel) -> Haul | None:
        transfer = Transfer(kernel, SALVAGE_PATIENCE)
        try:
            self._spool = Spool()
            return await self._spool.fill(transfer, self._settings.limits.workspace, unlock=True)
        except OSError:
            return None

    def renew(self) -> asyncio.Task[None]:
        if not self._renewal or self._renewal.done():
            self._renewal = self._tasks.spawn(self._renew())
        return self._renewal

    async def _renew(self) -> None:
        await settled(self.bury(), None)
        kernel = await self._supply.take(urgent=True)
        try:
            if self._spool:
                await self._refill(kernel, self._spool)
        except (SandboxEnded, TimeoutError):
            self._supply.retire(kernel, "crashed")  # the spool is still whole, for the next one
        except BaseException:
            self._supply.retire(kernel, "closed")
            raise
        else:
            self._drop_spool()
            self._occupy(kernel)

    async def _refill(self, kernel: Kernel, spool: Spool) -> None:
        try:
            await spool.pour(Transfer(kernel, self._settings.patience))
        except (SandboxEnded, TimeoutError):
            raise
        except OSError as error:  # they collide with what `setup` wrote
            what = f"Not all files could be put back ({one_line(str(error))})."
            self.tell(Loss(what, "Check what /workspace holds."))

    def clear(self, reason: str) -> None:
        """Give up the sandbox and all that was kept of earlier ones."""
        for task in (self._renewal, self._burial):
            if task:
                task.cancel()
        self._renewal = self._burial = None
        self.untold = []
        self._drop_spool()
        self._release(reason)

    def close(self, closed: Closed) -> None:
        self._closed = closed
        self.clear(closed.reason)

    def _drop_spool(self) -> None:
        spool, self._spool = self._spool, None
        if spool:
            spool.close()

    def _release(self, reason: str) -> None:
        kernel, self.kernel = self.kernel, None
        if kernel:
            self._supply.retire(kernel, reason)
