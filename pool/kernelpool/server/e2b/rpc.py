"""Connect's JSON protocol, in which the SDKs call a sandbox's files and processes."""

from __future__ import annotations

import struct
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import aclosing
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from ...wire import to_json
from ..frontend import FAILURE
from ..problems import EXPECTED, Json, Problem, problem_of
from ..v1.streams import StreamedResponse, Write
from .errors import status_and_message

STREAM = "application/connect+json"
_ENVELOPE = struct.Struct(">BI")  # flags, and the length of the JSON that follows
_LAST = 2
_CODES = {
    400: "invalid_argument",
    403: "permission_denied",
    404: "not_found",
    409: "already_exists",
    422: "invalid_argument",
    429: "resource_exhausted",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
}


class Route(APIRoute):
    """Its errors have Connect's codes. The JavaScript SDK does not go by the HTTP status."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            try:
                return await handle(request)
            except EXPECTED as error:
                request.scope[FAILURE] = error
                status, body = _failure(error)
                if request.headers.get("content-type", "").startswith(STREAM):
                    return Response(_wrap({"error": body}, _LAST), media_type=STREAM)
                return Json(body, status)

        return handler


def _failure(error: Exception) -> tuple[int, dict[str, str]]:
    status, message = status_and_message(problem_of(error))
    return status, {"code": _CODES.get(status, "aborted"), "message": message}


def _wrap(message: object, flags: int = 0) -> bytes:
    body = to_json(message)
    return _ENVELOPE.pack(flags, len(body)) + body


async def messages(request: Request) -> AsyncIterator[bytes]:
    """The JSON of each message in a request's stream."""
    pending = bytearray()
    async for chunk in request.stream():
        pending += chunk
        while len(pending) >= _ENVELOPE.size:
            flags, size = _ENVELOPE.unpack_from(pending)
            if flags or len(pending) < (end := _ENVELOPE.size + size):
                break
            yield bytes(pending[_ENVELOPE.size : end])
            del pending[:end]
    if pending:
        raise Problem(400, "The body must be uncompressed Connect messages, as JSON.")


async def one_message(request: Request) -> bytes:
    found = [message async for message in messages(request)]
    if len(found) != 1:
        raise Problem(400, "The body must be one Connect message.")
    return found[0]


def one_reply(message: object) -> Response:
    return Response(_wrap(message) + _wrap({}, _LAST), media_type=STREAM)


def event_stream(events: AsyncGenerator[object, None]) -> Response:
    async def write_body(write: Write) -> None:
        end = {}
        try:
            async with aclosing(events):
                async for event in events:
                    await write(_wrap({"event": event}))
        except EXPECTED as error:
            end = {"error": _failure(error)[1]}
        await write(_wrap(end, _LAST))

    return StreamedResponse(write_body, STREAM, ping=_wrap({"event": {"keepalive": {}}}))
