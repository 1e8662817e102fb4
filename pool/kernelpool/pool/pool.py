"""A pool in this process: opening and closing it, and the way in to its leases."""

from __future__ import annotations

import asyncio
import contextlib
import os
from typing import TYPE_CHECKING, Any

from ..arguments import CellArguments
from ..backends import create_backend
from ..backends.base import Engine
from ..config import Settings, check_options
from ..errors import BackendError, Closed, check_process, pool_closed
from ..kernel import COMMAND, Message
from ..limits import parse_size
from ..mounts import check_mounts
from ..records import Stats
from ..relay import OutputSink
from ..result import Result
from ..session import Checkpoint, LocalSession
from ..session.host_tools import Toolbox
from ..session.recovery.checkpoint import state_of
from ..snapshot import Starter
from ..spec import Spec
from ..tasks import Tasks, check_loop, settled
from .events import Observers
from .leases import Leases
from .tool_description import describe
from .warm_pool import WarmPool

if TYPE_CHECKING:
    from ..store import Store


class LocalPool:
    """It opens on first use. Keys are the caller's to check, as the service's are longer."""

    engine: Engine
    _starter: Starter
    _warm: WarmPool
    _leases: Leases

    def __init__(self, **options: Any) -> None:
        check_options(options)
        self.settings = settings = Settings(**options)
        self.spec = Spec(
            command=COMMAND,
            limits=settings.limits,
            image=settings.image,
            runtime=settings.runtime,
            mounts=check_mounts(settings.mounts or {}),
            waive=frozenset(settings.waive),
            packages=bool(settings.allow_hosts),
            disk_folder=str(os.path.abspath(settings.disk_folder))
            if settings.disk_folder
            else None,
            disk_reserve=parse_size("disk_reserve", settings.disk_reserve),
            storage_class=settings.storage_class,
            namespace=settings.namespace,
            node_selector=dict(settings.node_selector or {}),
            pull_secrets=tuple(settings.pull_secrets),
        )
        self._backend = create_backend(settings.backend)
        self._tasks = Tasks()
        self.observers = Observers()
        self.store: Store | None = None
        self._inventory: dict[str, Any] = {}
        self._describing = asyncio.Lock()
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._is_open = False
        self._pid = 0

    async def lease(
        self,
        key: str | None = None,
        restore: Checkpoint | None = None,
        toolbox: Toolbox | None = None,
    ) -> LocalSession:
        state = state_of(restore)
        await self.open()
        session = await self._leases.lease(key, state)
        if toolbox:
            session.slot.tools.toolbox = toolbox
        return session

    async def get(self, key: str) -> LocalSession | None:
        await self.open()
        return await self._leases.get(key)

    async def sessions(self, asleep: bool = False) -> list[LocalSession]:
        await self.open()
        sleeping = await self._leases.asleep() if asleep else []
        return [*self._leases.live, *sleeping]

    async def why_gone(self, key: str) -> Closed | None:
        return await self._leases.why_gone(key)

    def ending_of(self, lease_id: str) -> Closed | None:
        """How one of the latest leases ended."""
        return self._leases.endings.get(lease_id)

    async def run(self, cell: CellArguments, sink: OutputSink | None) -> Result:
        session = await self.lease_for_one()
        try:
            return await session.start(cell, sink).result()
        finally:
            session.end()

    async def lease_for_one(self) -> LocalSession:
        session = await self.lease()
        session.slot.recovers = False
        return session

    async def wait(self) -> None:
        await self.open()
        await self._warm.wait_for(self._warm.size)

    def stop_refilling(self) -> None:
        """The warm sandboxes are still handed out, but others start only when they are needed."""
        self._warm.size = 0

    async def describe(self) -> str:
        await self.open()
        async with self._describing:
            if not self._inventory:
                # Not a lease, so a full pool can answer too; and not a leased kernel, whose cells
                # could have chosen the words.
                kernel = await self._leases.take()
                try:
                    request = Message("kernelpool_request", {"op": "packages"})
                    self._inventory = (await kernel.ask(request, 60)).reply or {}
                finally:
                    self._warm.retire(kernel, "described")
        return describe(self.settings, self._inventory)

    async def stats(self) -> Stats:
        if not (self._is_open and self._closing):
            await self.open()
        return self.stats_now()

    def stats_now(self) -> Stats:
        warm, leases = self._warm, self._leases
        return Stats(
            backend=self.engine.name,
            warm=len(warm.ready),
            starting=len(warm.starting),
            leased=len(leases.live),
            waiting=leases.waiting,
            max_sessions=leases.admission.slots,
            leases=leases.total,
            cells=leases.cells,
            started=warm.started,
            destroyed=sum(warm.ends.values()),
            ends=dict(warm.ends),
            start_failures=warm.failures,
            last_failure=str(warm.last_failure) if warm.last_failure else None,
            snapshot=self._starter.status,
        )

    async def close(self) -> None:
        if self._pid not in (0, os.getpid()):
            return
        if not self._closing:
            if self._is_open and self._opening:
                check_loop(self._opening.get_loop())
            self._closing = asyncio.get_running_loop().create_task(self._close())
        if not self._closing.done():
            await asyncio.shield(self._closing)

    async def open(self) -> None:
        check_process(self._pid or os.getpid())
        if not self._is_open and not self._closing:
            # An opening that failed has left nothing, so the next call may try again.
            if not self._opening or self._opening.done():
                self._pid = os.getpid()
                self._opening = asyncio.get_running_loop().create_task(self._start())
                # Whoever wanted its error may have been cancelled by then.
                self._opening.add_done_callback(lambda t: t.cancelled() or t.exception())
            opening = self._opening
            await settled(opening, None)
            if not opening.cancelled():
                opening.result()
        if self._closing:
            raise pool_closed()
        if self._opening:
            check_loop(self._opening.get_loop())

    async def _start(self) -> None:
        settings, backend, leases = self.settings, self._backend, None
        store = None
        if settings.store:
            from ..store import Store  # it needs POSIX, and the HTTP client does not

            self.store = store = Store(settings, self._tasks)
        try:
            if store:
                await store.open()
            self.engine = engine = await backend.open(self.spec)
            self._starter = starter = Starter(backend, engine, self.spec, settings)
            await starter.open()
            self._warm = WarmPool(
                lambda volume: starter.start(self._warm.needed, volume),
                settings.warm,
                engine.cpus,
                self._tasks,
                self.observers,
            )
            slots = settings.max_sessions or max(engine.memory * 2 // settings.limits.memory, 1)
            self._leases = leases = Leases(
                settings,
                slots,
                engine.facts.get("image", ""),
                self._warm,
                store,
                self._tasks,
                self.observers,
            )
            self._tasks.spawn(self._sweep())
            if settings.warm:
                await self._warm.wait_for(1)
            else:
                self._warm.retire(await self._warm.take(None), "unused")
        except BaseException:
            self._backend = create_backend(settings.backend)
            if store:
                store.close()
            if leases:
                await leases.close()
                self._starter.close()
            await self._tasks.wait()
            await backend.close()
            raise
        self._is_open = True

    async def _sweep(self) -> None:
        with contextlib.suppress(BackendError):  # starting a sandbox will say what is wrong
            await self._backend.sweep(self.spec.disk_folder)

    async def _close(self) -> None:
        if self._opening and not self._opening.done():
            self._opening.cancel()
            await asyncio.wait([self._opening])
        if self._is_open:
            await self._leases.close()
            self._starter.close()
        await self._tasks.wait()
        await self._backend.close()
