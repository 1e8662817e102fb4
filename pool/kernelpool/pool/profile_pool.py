"""The sandboxes of one profile: its backend, its snapshot and its warm pool."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Coroutine
from typing import Any

from ..backends.base import Backend, Engine
from ..config import Settings
from ..errors import BackendError
from ..groups import DEFAULT_PROFILE, Group, Groups
from ..kernel import COMMAND, Kernel, Message
from ..limits import parse_size
from ..mounts import check_mounts
from ..snapshot import Starter
from ..spec import Spec
from ..tasks import Tasks
from .events import Observers
from .tool_description import describe
from .warm_pool import WarmPool


class ProfilePool:
    """After an opening that failed, it needs a new `backend`."""

    engine: Engine
    starter: Starter
    warm: WarmPool

    def __init__(self, name: str, settings: Settings, backend: Backend) -> None:
        self.name, self.settings, self.backend = name, settings, backend
        self.spec = Spec(
            command=COMMAND,
            limits=settings.limits,
            image=settings.image,
            runtime=settings.runtime,
            mounts=check_mounts(settings.mounts or {}),
            waive=frozenset(settings.waive),
            packages=bool(settings.allow_hosts),
            disk_folder=os.path.abspath(settings.disk_folder) if settings.disk_folder else None,
            disk_reserve=parse_size("disk_reserve", settings.disk_reserve),
            storage_class=settings.storage_class,
            namespace=settings.namespace,
            node_selector=dict(settings.node_selector or {}),
            pull_secrets=tuple(settings.pull_secrets),
        )
        self._is_open = False
        self._inventory: dict[str, Any] = {}
        self._describing = asyncio.Lock()

    async def open(self, groups: Groups, tasks: Tasks, observers: Observers) -> None:
        self.engine = engine = await self.backend.open(self.spec)
        self.starter = starter = Starter(self.backend, engine, self.spec, self.settings)
        await starter.open()
        self.warm = WarmPool(
            lambda volume: starter.start(self.warm.needed, volume),
            self.settings.warm,
            engine.cpus,
            groups,
            tasks,
            observers,
        )
        self._is_open = True
        if self.name == DEFAULT_PROFILE:  # they all have the same engine
            tasks.spawn(self._sweep())
        if self.settings.warm:
            await self.warm.wait_for(1)
        else:
            self.warm.retire(await self.warm.take(groups.default, None), "unused")

    async def _sweep(self) -> None:
        with contextlib.suppress(BackendError):  # starting a sandbox will say what is wrong
            await self.backend.sweep(self.spec.disk_folder)

    async def describe(self, take: Callable[[], Coroutine[Any, Any, Kernel]], group: Group) -> str:
        inventory = await self.inventory(take)
        return describe(self.settings, inventory, group.cap_timeout(self.settings.timeout))

    async def inventory(self, take: Callable[[], Coroutine[Any, Any, Kernel]]) -> dict[str, Any]:
        async with self._describing:
            if not self._inventory:
                # Not a lease, so a full pool can answer too; and not a leased kernel, whose cells
                # could have chosen the words.
                kernel = await take()
                try:
                    request = Message("kernelpool_request", {"op": "packages"})
                    self._inventory = (await kernel.ask(request, 60)).reply or {}
                finally:
                    self.warm.retire(kernel, "described")
        return self._inventory

    def stop(self) -> None:
        """Give up the warm sandboxes. The backend is closed once they have been destroyed."""
        if self._is_open:
            self.warm.close()
            self.starter.close()
        self._is_open = False
