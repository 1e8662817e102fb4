"""Replies that go out in pieces: server-sent events, and downloads."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Coroutine
from typing import IO, Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...session.workspace.host_files import chunks_of
from ...wire import BYTES, EVENTS, to_json, to_segment
from ..frontend import while_connected
from ..problems import EXPECTED, problem_of

PING_SECONDS = 15  # proxies cut a stream that is silent

Write = Callable[[bytes], Awaitable[None]]
Emit = Callable[[str, object], Awaitable[None]]


def wants_events(request: Request) -> bool:
    return EVENTS in request.headers.get("accept", "")


class StreamedResponse(Response):
    """Unlike Starlette's, it cancels once, as the core expects, and it always cleans up."""

    def __init__(self, headers: dict[str, str], cleanup: Callable[[], object]) -> None:
        self.status_code, self.background = 200, None
        self.init_headers(headers)
        self._cleanup = cleanup

    async def _write_body(self, write: Write) -> None:
        raise NotImplementedError

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            with contextlib.suppress(ClientDisconnect):
                await while_connected(Request(scope, receive), self._write_body(write))
        finally:
            self._cleanup()
        await send({"type": "http.response.body"})


class Events(StreamedResponse):
    """What `tell` emits. If it raises, the last event is `error`."""

    media_type = EVENTS

    def __init__(
        self,
        tell: Callable[[Emit], Coroutine[Any, Any, None]],
        cleanup: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__({"X-Accel-Buffering": "no"}, cleanup)
        self._tell = tell

    async def _write_body(self, write: Write) -> None:
        async def emit(event: str, data: object) -> None:
            await write(b"event: %b\ndata: %b\n\n" % (event.encode(), to_json(data)))

        async def ping() -> None:
            while True:
                await asyncio.sleep(PING_SECONDS)
                await write(b":\n\n")

        pinging = asyncio.create_task(ping())
        try:
            await self._tell(emit)
        except EXPECTED as error:
            await emit("error", problem_of(error).to_dict())
        finally:
            pinging.cancel()


class Download(StreamedResponse):
    """An open file, which it closes. No browser shows it as a page, whatever its name."""

    media_type = BYTES

    def __init__(self, file: IO[bytes], name: str) -> None:
        size = file.seek(0, os.SEEK_END)
        super().__init__({"Content-Length": str(size), **attachment(name)}, file.close)
        self._file = file

    async def _write_body(self, write: Write) -> None:
        async for chunk in chunks_of(self._file):
            await write(chunk)


def attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{to_segment(name)}"}
