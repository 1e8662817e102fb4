"""Replies that go out in pieces: server-sent events, and downloads."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...wire import EVENTS, to_json, to_segment
from ..frontend import while_connected
from ..problems import EXPECTED, problem_of

PING_SECONDS = 15  # proxies cut a stream that is silent

Write = Callable[[bytes], Awaitable[None]]
Emit = Callable[[str, object], Awaitable[None]]


def wants_events(request: Request) -> bool:
    return EVENTS in request.headers.get("accept", "")


class StreamedResponse(Response):
    """Unlike Starlette's, it cancels once, as the core expects, and it always cleans up."""

    def __init__(
        self,
        write_body: Callable[[Write], Coroutine[Any, Any, None]],
        media_type: str,
        cleanup: Callable[[], object] = lambda: None,
        headers: dict[str, str] | None = None,
        ping: bytes = b"",
    ) -> None:
        """`ping` is written now and then, between two pieces."""
        self.status_code, self.background, self.media_type = 200, None, media_type
        self.init_headers(headers or {"X-Accel-Buffering": "no"})
        self._write_body, self._cleanup, self._ping = write_body, cleanup, ping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(data: bytes) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})
            await asyncio.sleep(0)  # a write to a fast client never waits, and others need a turn

        async def ping() -> None:
            while True:
                await asyncio.sleep(PING_SECONDS)
                await write(self._ping)

        pinging = asyncio.create_task(ping()) if self._ping else None
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            with contextlib.suppress(ClientDisconnect):
                await while_connected(Request(scope, receive), self._write_body(write))
        finally:
            if pinging:
                pinging.cancel()
            self._cleanup()
        await send({"type": "http.response.body"})


class Events(StreamedResponse):
    """What `tell` emits. If it raises, the last event is `error`."""

    def __init__(
        self,
        tell: Callable[[Emit], Coroutine[Any, Any, None]],
        cleanup: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__(self._write_events, EVENTS, cleanup, ping=b":\n\n")
        self._tell = tell

    async def _write_events(self, write: Write) -> None:
        async def emit(event: str, data: object) -> None:
            await write(b"event: %b\ndata: %b\n\n" % (event.encode(), to_json(data)))

        try:
            await self._tell(emit)
        except EXPECTED as error:
            await emit("error", problem_of(error).to_dict())


def attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{to_segment(name)}"}
