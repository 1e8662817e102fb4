"""How a session's files get from a sandbox that has ended to the next one."""

from __future__ import annotations

import asyncio
from typing import Protocol

from ...backends.base import Volume
from ...config import Settings
from ...kernel import Kernel
from ...kernel.transfer import Transfer
from ...tasks import Tasks, settled
from ..losses import Loss, PendingLosses
from .state import RecoveryState


class SandboxSource(Protocol):
    """Where a session gets sandboxes, and gives them up."""

    async def take(self, urgent: bool = False, volume: Volume | None = None) -> Kernel:
        """A kernel that has served nobody. A replacement is urgent: it goes before new leases.

        With a `volume`, one is started on it, and the volume stays the caller's.
        """

    def retire(self, kernel: Kernel, reason: str) -> None:
        """Destroy it, in the background."""


class Carryover:
    """A volume is handed over, where there is one. Otherwise the host holds a copy of the files.

    For each replacement the slot calls `collect`, and then `next_sandbox` and `restore` until a
    sandbox lives through both, and then `complete`.
    """

    def __init__(self, settings: Settings, source: SandboxSource, tasks: Tasks) -> None:
        self._settings = settings
        self._source = source
        self._tasks = tasks
        self._volume: Volume | None = None
        self._user: Kernel | None = None  # the latest sandbox on that volume
        self._starting: asyncio.Task[object] | None = None

    @property
    def holds_volume(self) -> bool:
        """The files are on a volume, and only a new sandbox can reach them."""
        return bool(self._volume and self._volume.usable)

    async def collect(self, kernel: Kernel, recovery: RecoveryState, loss: Loss) -> None:
        """Take the files of a kernel that has stopped, and note in `loss` what became of them."""
        if (volume := kernel.volume) and await volume.can_hand_over():
            self._volume, self._user, kernel.volume = volume, kernel, None
            loss.files, loss.report = "handed_over", None
        else:
            if await recovery.salvage(kernel):
                loss.files = "salvaged"
            # The salvage's report, or that of the last checkpoint, which it has waited for.
            loss.report, recovery.report = recovery.report, None
        await recovery.settle()

    async def next_sandbox(self) -> Kernel:
        if volume := self._volume:
            self._starting = asyncio.current_task()
            if self._user:
                await self._user.destroy()  # two sandboxes never write to one volume
            await volume.prepare_handover()
            if await volume.can_hand_over():
                self._user = await self._source.take(urgent=True, volume=volume)
                return self._user
        return await self._source.take(urgent=True)

    async def restore(
        self, kernel: Kernel, recovery: RecoveryState, loss: Loss, pending: PendingLosses
    ) -> None:
        """Give the files to that sandbox."""
        if self._volume and kernel is self._user:
            return
        if self._volume:  # it was lost while it waited
            self.drop()
            loss.files = "older" if recovery.files.count else "unreachable"
            pending.add(loss)
        await recovery.files.restore(Transfer(kernel, self._settings.control_timeout))

    def complete(self, kernel: Kernel) -> bool:
        """The sandbox is the session's now. Returns whether it took over a volume."""
        volume, self._volume, self._user, self._starting = self._volume, None, None, None
        kernel.volume = volume or kernel.volume
        return volume is not None

    def drop(self) -> None:
        """Remove the volume that is waiting, if one is."""
        if self._volume:
            self._tasks.spawn(_remove(self._volume, self._user, self._starting))
        self._volume = self._user = self._starting = None


async def _remove(
    volume: Volume, user: Kernel | None, starting: asyncio.Task[object] | None
) -> None:
    if starting:
        await settled(starting, None)
    if user:
        await user.destroy()
    await volume.remove()
