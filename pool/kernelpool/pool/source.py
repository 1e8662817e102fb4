"""Where one lease gets its sandboxes: from its profile, in its group's turn, with its env."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from .. import tracing
from ..backends.base import Volume
from ..errors import BackendError, PoolBusy
from ..groups import Group
from ..kernel import Kernel, launch
from .admission import Slot
from .profile_pool import ProfilePool

_ATTEMPTS = 4


class LeaseSource:
    """`too_slow` gives the error for a caller whose sandbox was not ready in time."""

    def __init__(
        self,
        profile: ProfilePool,
        group: Group,
        env: Mapping[str, str] | None,
        too_slow: Callable[[Slot], PoolBusy],
    ) -> None:
        self.group = group
        self.settings = profile.settings
        self.image = profile.engine.facts.get("image", "")
        self._profile = profile
        self._env = env
        self._too_slow = too_slow

    def new_slot(self) -> Slot:
        return Slot(self.group, self._profile.name, self.settings.limits.memory)

    async def take(self, urgent: bool = False, volume: Volume | None = None) -> Kernel:
        with tracing.span("start", profile=self._profile.name) as set_attributes:
            kernel = await self._take(urgent, volume)
            set_attributes(sandbox=kernel.id)
        return kernel

    async def _take(self, urgent: bool, volume: Volume | None) -> Kernel:
        for _ in range(_ATTEMPTS):
            try:
                kernel = await self._profile.warm.take(
                    self.group, self.settings.start_timeout, urgent, volume
                )
            except TimeoutError:
                raise self._too_slow(self.new_slot()) from None
            # From here on it may hold the lease's secrets, so it never goes back to the warm pool.
            try:
                seconds = self.settings.control_timeout
                if not self._env or await launch.set_environment(kernel, self._env, seconds):
                    return kernel
            except BaseException:
                self.retire(kernel, "closed")
                raise
            self.retire(kernel, "died_warm")
            if volume:
                await kernel.destroy()  # two sandboxes never write to one volume
        raise BackendError("Each new sandbox failed as the lease's env was set. Check `env`.")

    def retire(self, kernel: Kernel, reason: str) -> None:
        self._profile.warm.retire(kernel, reason)
