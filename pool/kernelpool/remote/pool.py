"""`connect_async`. The methods are those of AsyncPool, which documents them."""

from __future__ import annotations

import asyncio
import os
import tempfile
import weakref
from collections.abc import Generator
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import httpx

from ..config import check_key
from ..errors import Closed
from ..limits import Limits
from ..pool.pool import Lease
from ..records import Stats
from ..result import Result
from ..session import AsyncSession, Checkpoint, local
from ..session.session import FORKED, OnOutput
from ..tasks import resolve
from ..wire import EVENTS, to_segment
from .files import body_of
from .http_client import HttpClient
from .replies import NotFound, record_of
from .session import AsyncRemoteSession, Body, Sink, cell_body, read_cell, relay

FAREWELL_SECONDS = 5
NO_TOOLS = (
    "A remote pool takes no tools=: they are functions of this process, which the service cannot "
    "call. Use a local Pool."
)


class AsyncRemotePool:
    """The pool of a `kernelpool serve`, for asyncio. It connects when awaited, entered or used."""

    _limits: Limits

    def __init__(self, url: str | None = None, *, token: str | None = None) -> None:
        self._http = HttpClient(url, token)
        self._pid = os.getpid()
        self._is_open = False
        self._handles: weakref.WeakValueDictionary[str, AsyncRemoteSession]
        self._handles = weakref.WeakValueDictionary()
        self._tethers: dict[asyncio.Task[None], asyncio.Future[AsyncRemoteSession]] = {}

    def __await__(self) -> Generator[Any, None, AsyncRemotePool]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncRemotePool:
        try:
            await self._open()
        except BaseException:
            await self.close()  # there will be no exit to do it
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def lease(
        self, key: str | None = None, *, restore: Checkpoint | None = None, tools: object = None
    ) -> Lease:
        """A session: the key's own, or a new one. One with no key ends with this client."""
        if restore is not None and not isinstance(restore, Checkpoint):
            raise TypeError("restore takes a Checkpoint. For a file, use Checkpoint.load(path).")
        if tools:
            raise ValueError(NO_TOOLS)
        return Lease(self._lease(None if key is None else check_key(key), restore))

    async def _lease(self, key: str | None, restore: Checkpoint | None) -> AsyncSession:
        await self._open()
        if restore is None:
            request = self._http.open("POST", "/sessions", {"key": key}, events=key is None)
            return await self._take(request)
        route = "/restore" if key is None else f"/restore?key={to_segment(key)}"
        with tempfile.TemporaryDirectory() as folder:
            await asyncio.to_thread(restore.save, path := Path(folder, "checkpoint"))
            content = body_of(local.chunks_of(path))
            return await self._take(
                self._http.open("POST", route, content=content, events=key is None)
            )

    async def get(self, key: str) -> AsyncSession | None:
        """The key's session, if it has one. This never creates one."""
        route = f"/sessions/{to_segment(check_key(key))}"
        await self._open()
        try:
            return self._handle(await self._http.ask("GET", route))
        except NotFound:
            return None

    async def sessions(self) -> list[AsyncSession]:
        """The live sessions of this token."""
        await self._open()
        return list(map(self._handle, (await self._http.ask("GET", "/sessions"))["sessions"]))

    async def run(
        self, code: str, *, timeout: float | None = None, on_output: OnOutput | None = None
    ) -> Result:
        """Run one cell in a sandbox of its own."""
        cell = cell_body(code, timeout, on_output)
        return await relay(lambda sink: self._run(cell, sink), on_output)

    async def _run(self, cell: Body, sink: Sink | None) -> Result:
        await self._open()
        async with self._http.open("POST", "/run", cell, events=bool(sink)) as reply:
            return (await read_cell(self._http, reply, sink))[0]

    async def stats(self) -> Stats:
        await self._open()
        return record_of(Stats, (await self._http.ask("GET", "/pool"))["stats"])

    async def describe(self) -> str:
        await self._open()
        return str((await self._http.ask("GET", "/describe"))["text"])

    async def close(self) -> None:
        """Hang up. This client's leases with no key end; keyed ones stay in the service."""
        if os.getpid() != self._pid or self._http.closed:
            return
        # Hanging up would do, but for a forked child that still holds the sockets.
        held = [taken.result() for taken in self._tethers.values() if taken.done()]
        tasks = [*(asyncio.create_task(session.close()) for session in held), *self._tethers]
        try:
            if held:
                await asyncio.wait(tasks[: len(held)], timeout=FAREWELL_SECONDS)
        finally:
            await self._http.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise Closed(FORKED, "forked")
        self._http.check_open()

    async def _open(self) -> None:
        self._check_usable()
        if not self._is_open:
            about = await self._http.ask("GET", "/pool")
            try:
                self._limits = record_of(Limits, about["limits"])
            except (LookupError, TypeError):
                raise self._http.stranger() from None
            self._is_open = True

    def _handle(self, about: dict[str, Any]) -> AsyncRemoteSession:
        session = self._handles.setdefault(about["lease"], AsyncRemoteSession(self, about))
        session._sandbox_id = about["sandbox_id"]
        return session

    async def _take(self, request: AbstractAsyncContextManager[httpx.Response]) -> AsyncSession:
        """The session that a request makes. If it has no key, the reply is a stream, its tether:
        the service ends the lease as soon as that breaks, so a killed client leaks nothing."""
        taken: asyncio.Future[AsyncRemoteSession] = asyncio.get_running_loop().create_future()

        async def hold() -> None:
            async with request as reply:
                if not reply.headers.get("content-type", "").startswith(EVENTS):
                    resolve(taken, self._handle(await self._http.read(reply)))
                    return
                async for _, about in self._http.events(reply):
                    resolve(taken, self._handle(about))

        def forget(_: object) -> None:
            del self._tethers[tether]
            if not tether.cancelled():
                tether.exception()  # the session's next call will say what became of it

        tether = asyncio.create_task(hold())
        self._tethers[tether] = taken
        tether.add_done_callback(forget)
        try:
            either: list[asyncio.Future[Any]] = [taken, tether]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            tether.cancel()
            raise
        if not taken.done():
            self._http.check_open()
            raise tether.exception() or self._http.broken()
        return taken.result()
