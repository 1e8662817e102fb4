"""AsyncPool: opening and closing, and the way in to the leases."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from ..backends import create_backend
from ..backends.base import Engine
from ..config import (
    Settings,
    arguments_of,
    check_callback,
    check_code,
    check_key,
    check_options,
    check_seconds,
)
from ..errors import BackendError, Closed
from ..kernel import COMMAND, Kernel, Message, start_kernel
from ..mounts import check_mounts
from ..records import Stats
from ..result import Result
from ..session import AsyncSession, Checkpoint
from ..session.session import FORKED, OnOutput
from ..session.tools import Functions, Toolbox
from ..spec import Spec
from ..tasks import Tasks, check_loop, in_thread, settled
from .description import describe
from .events import Event, Observers
from .leases import Leases
from .stock import Stock
from .store import Store


class Lease(Coroutine[Any, Any, AsyncSession]):
    """What `AsyncPool.lease` returns: await it, make a task of it, or enter it."""

    def __init__(self, opening: Coroutine[Any, Any, AsyncSession]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, AsyncSession]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> AsyncSession:
        self._session = await self._opening
        return self._session

    async def __aexit__(self, *exc_info: object) -> None:
        await self._session.__aexit__(*exc_info)


class AsyncPool:
    """A pool of warm sandboxes, for asyncio. It opens on entry or on first use.

    docs/api.md describes the arguments.
    """

    _engine: Engine
    _stock: Stock
    _leases: Leases

    @arguments_of(Settings)
    def __init__(self, **options: Any) -> None:
        check_options(options)
        self._settings = settings = Settings(**options)
        self._spec = Spec(
            command=COMMAND,
            limits=settings.limits,
            image=settings.image,
            runtime=settings.runtime,
            mounts=check_mounts(settings.mounts or {}),
            waive=frozenset(settings.waive),
            packages=bool(settings.allow_hosts),
            namespace=settings.namespace,
            node_selector=dict(settings.node_selector or {}),
            pull_secrets=tuple(settings.pull_secrets),
        )
        self._backend = create_backend(settings.backend)
        self._tasks = Tasks()
        self._observers = Observers()
        self._inventory: dict[str, Any] = {}
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._is_open = False
        self._pid = 0

    async def __aenter__(self) -> AsyncPool:
        try:
            await self._open()
        except asyncio.CancelledError:
            await self.close()  # there will be no exit to do it
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def lease(
        self,
        key: str | None = None,
        *,
        restore: Checkpoint | None = None,
        tools: Functions | None = None,
    ) -> Lease:
        """A session: the key's own if it has one, else a new one, after a wait if the pool is full.

        Leaving `async with` ends a lease that has no key. One with a key lasts until it is closed
        or expires. `restore` starts the new session from a checkpoint. `tools` are functions
        of the host that its cells may call; they replace any that the session had.
        """
        key = None if key is None else check_key(key)
        return Lease(self._lease(key, restore, None if tools is None else Toolbox(tools)))

    async def _lease(
        self, key: str | None, restore: Checkpoint | None = None, toolbox: Toolbox | None = None
    ) -> AsyncSession:
        if restore is not None and not isinstance(restore, Checkpoint):
            raise TypeError("restore takes a Checkpoint. For a file, use Checkpoint.load(path).")
        await self._open()
        session = await self._leases.lease(key, restore._state if restore else None)
        if toolbox:
            session._seat.desk.toolbox = toolbox
        return session

    async def get(self, key: str) -> AsyncSession | None:
        """The key's session, if it has one, awake or asleep. This never creates one."""
        return await self._get(check_key(key))

    async def _get(self, key: str) -> AsyncSession | None:
        await self._open()
        return await self._leases.get(key)

    async def sessions(self) -> list[AsyncSession]:
        """The sessions that hold a place. Those asleep in the store do not."""
        await self._open()
        return list(self._leases.live)

    async def run(
        self, code: str, *, timeout: float | None = None, on_output: OnOutput | None = None
    ) -> Result:
        """Run one cell in a sandbox of its own."""
        async with await self._lease_for_one(code, timeout, on_output) as session:
            return await session.run(code, timeout=timeout, on_output=on_output)

    async def _lease_for_one(
        self, code: str, timeout: float | None, on_output: object
    ) -> AsyncSession:
        # A bad argument should not cost a sandbox.
        check_code(code)
        check_callback(on_output)
        check_seconds("timeout", 1 if timeout is None else timeout)
        session = await self._lease(None)
        session._seat.carry_files = False
        return session

    async def wait(self) -> None:
        """Wait until the stock is full."""
        await self._open()
        await self._stock.wait_for(self._stock.warm)

    async def describe(self) -> str:
        """The sandboxes, for a tool's description: limits, packages, what lasts, no network."""
        await self._open()
        if not self._inventory:
            # Not a lease, so a full pool can answer too; and not a leased kernel, whose cells
            # could have chosen the words.
            kernel = await self._stock.take()
            try:
                request = Message("kernelpool_request", {"op": "packages"})
                self._inventory = (await kernel.ask(request, 60)).reply or {}
            finally:
                self._stock.retire(kernel, "described")
        return describe(self._settings, self._inventory)

    def _observe(self, observer: Callable[[Event], None]) -> None:
        """`observer` is called on the loop, and must not block."""
        self._observers.append(observer)

    async def stats(self) -> Stats:
        if not (self._is_open and self._closing):
            await self._open()
        return self._stats()

    def _stats(self) -> Stats:
        stock, leases = self._stock, self._leases
        return Stats(
            backend=self._engine.name,
            warm=len(stock.ready),
            starting=len(stock.starting),
            leased=len(leases.live),
            waiting=leases.admission.waiting,
            max_sessions=leases.admission.places,
            leases=leases.total,
            cells=leases.cells,
            started=stock.started,
            destroyed=sum(stock.ends.values()),
            ends=dict(stock.ends),
            start_failures=stock.failures,
            last_failure=str(stock.last_failure) if stock.last_failure else None,
        )

    async def close(self) -> None:
        """End every lease, and wait until every sandbox is gone."""
        if self._pid not in (0, os.getpid()):
            return
        if not self._closing:
            if self._is_open and self._opening:
                check_loop(self._opening.get_loop())
            self._closing = asyncio.get_running_loop().create_task(self._close())
        if not self._closing.done():
            await asyncio.shield(self._closing)

    async def _open(self) -> None:
        if self._pid not in (0, os.getpid()):
            raise Closed(FORKED, "forked")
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
            raise Closed("The pool was closed.", "pool_closed")
        if self._opening:
            check_loop(self._opening.get_loop())

    async def _start(self) -> None:
        settings, backend, leases = self._settings, self._backend, None
        try:
            if store := Store(settings) if settings.store else None:
                await in_thread(store.open)
            self._engine = engine = await backend.open(self._spec)

            async def start() -> Kernel:
                return await start_kernel(backend, settings, engine.remote, self._stock.needed)

            self._stock = Stock(start, settings.warm, engine.cpus, self._tasks, self._observers)
            places = settings.max_sessions or max(engine.memory * 2 // settings.limits.memory, 1)
            self._leases = leases = Leases(
                settings,
                places,
                engine.facts.get("image", ""),
                self._stock,
                store,
                self._tasks,
                self._observers,
            )
            self._tasks.spawn(self._sweep())
            if settings.warm:
                await self._stock.wait_for(1)
            else:
                self._stock.retire(await self._stock.take(), "unused")
        except BaseException:
            self._backend = create_backend(settings.backend)
            if leases:
                await leases.close()
            await self._tasks.wait()
            await backend.close()
            raise
        self._is_open = True

    async def _sweep(self) -> None:
        with contextlib.suppress(BackendError):  # starting a sandbox will say what is wrong
            await self._backend.sweep()

    async def _close(self) -> None:
        if self._opening and not self._opening.done():
            self._opening.cancel()
            await asyncio.wait([self._opening])
        if self._is_open:
            await self._leases.close()
        await self._tasks.wait()
        await self._backend.close()
