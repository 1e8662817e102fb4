"""The pool of a service."""

from __future__ import annotations

import asyncio
import os
import tempfile
import weakref
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path
from typing import Any

from ..arguments import CellArguments, LeaseArguments
from ..config import HostPath, check_profile_name
from ..limits import Limits
from ..records import ProfileStats, Stats, record_of
from ..relay import OutputSink
from ..result import Result
from ..session import Checkpoint
from ..session.host_tools import Toolbox
from ..session.recovery.checkpoint import state_of
from ..session.workspace.upload_download import chunks_at
from ..tasks import in_thread, log, resolve
from ..wire import EVENTS, to_json, to_segment
from .http_client import HttpClient
from .replies import NotFound
from .session import RemoteSession, Request, cell_body, read_cell

CLOSE_SECONDS = 5
NO_TOOLS = (
    "A remote pool takes no tools=: they are functions of this process, which the service cannot "
    "call. Use a local Pool."
)


async def _after(prefix: bytes, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    yield prefix
    async for chunk in chunks:
        yield chunk


class ServicePool:
    _limits: Limits

    def __init__(self, url: str | None, token: str | None, ca: HostPath | None) -> None:
        self.http = HttpClient(url, token, ca)
        self._is_open = False
        self._handles: weakref.WeakValueDictionary[str, RemoteSession]
        self._handles = weakref.WeakValueDictionary()
        self._streams: dict[asyncio.Task[None], asyncio.Future[RemoteSession]] = {}

    async def lease(
        self,
        key: str | None,
        restore: Checkpoint | None,
        toolbox: Toolbox | None,
        arguments: LeaseArguments,
    ) -> RemoteSession:
        state_of(restore)
        if toolbox and toolbox.specs:
            raise ValueError(NO_TOOLS)
        await self.open()
        given = arguments.given()  # older services lack the fields
        if restore is None:
            request = self.http.open("POST", "/sessions", {"key": key} | given, events=key is None)
            return await self._adopt(request)
        # In the body, as a URL ends up in the logs of proxies.
        prefix = to_json(given) if given else b""
        query = {"key": key and to_segment(key), "fields_size": len(prefix)}
        route = "/restore?" + "&".join(f"{name}={value}" for name, value in query.items() if value)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "checkpoint")
            await in_thread(lambda: restore.save(path))
            content = _after(prefix, chunks_at(path))
            return await self._adopt(
                self.http.open("POST", route, content=content, events=key is None)
            )

    async def get(self, key: str) -> RemoteSession | None:
        route = f"/sessions/{to_segment(key)}"
        await self.open()
        try:
            return self._handle(await self.http.ask("GET", route))
        except NotFound:
            return None

    async def sessions(self, asleep: bool) -> list[RemoteSession]:
        await self.open()
        found = await self.http.ask("GET", "/sessions?asleep=true" if asleep else "/sessions")
        if not found.get("complete", True):
            log.warning("a replica did not answer, so its sessions may be missing from the list")
        return list(map(self._handle, found["sessions"]))

    async def run(self, cell: CellArguments, sink: OutputSink | None) -> Result:
        body = cell_body(cell)
        await self.open()
        async with self.http.open("POST", "/run", body, events=bool(sink)) as reply:
            return (await read_cell(self.http, reply, sink))[0]

    async def stats(self) -> Stats:
        await self.open()
        stats = (await self.http.ask("GET", "/pool"))["stats"]
        profiles = {k: record_of(ProfileStats, v) for k, v in stats.get("profiles", {}).items()}
        return record_of(Stats, stats | {"profiles": profiles})

    async def describe(self, profile: str | None) -> str:
        route = (
            "/describe" if profile is None else f"/describe?profile={check_profile_name(profile)}"
        )
        await self.open()
        return str((await self.http.ask("GET", route))["text"])

    async def close(self) -> None:
        if os.getpid() != self.http.pid or self.http.closed:
            return
        # Hanging up would do, but for a forked child that still holds the sockets.
        held = [taken.result() for taken in self._streams.values() if taken.done()]
        tasks = [*(asyncio.create_task(session.close()) for session in held), *self._streams]
        try:
            if held:
                await asyncio.wait(tasks[: len(held)], timeout=CLOSE_SECONDS)
        finally:
            await self.http.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def open(self) -> None:
        self.http.check_open()
        if not self._is_open:
            about = await self.http.ask("GET", "/pool")
            try:
                self._limits = record_of(Limits, about["limits"])
            except (LookupError, TypeError):
                raise self.http.not_kernelpool() from None
            self._is_open = True

    def _handle(self, about: dict[str, Any]) -> RemoteSession:
        limits = record_of(Limits, about["limits"]) if "limits" in about else self._limits
        session = self._handles.setdefault(
            about["lease"], RemoteSession(self.http, about, limits, self._adopt)
        )
        session.sandbox_id = about["sandbox_id"]
        return session

    async def _adopt(self, request: Request) -> RemoteSession:
        """The session that a request makes. If it has no key, the reply is a stream:
        the service ends the lease as soon as that breaks, so a killed client leaks nothing."""
        taken: asyncio.Future[RemoteSession] = asyncio.get_running_loop().create_future()

        async def hold() -> None:
            async with request as reply:
                if not reply.headers.get("content-type", "").startswith(EVENTS):
                    resolve(taken, self._handle(await self.http.read(reply)))
                    return
                async for _, about in self.http.events(reply):
                    resolve(taken, self._handle(about))

        def forget(_: object) -> None:
            del self._streams[stream]
            if not stream.cancelled():
                stream.exception()  # the session's next call will say what became of it

        stream = asyncio.create_task(hold())
        self._streams[stream] = taken
        stream.add_done_callback(forget)
        try:
            either: list[asyncio.Future[Any]] = [taken, stream]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            stream.cancel()
            raise
        if not taken.done():
            self.http.check_open()
            raise stream.exception() or self.http.broken()
        return taken.result()
