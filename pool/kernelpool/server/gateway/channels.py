"""One websocket to a kernel. A cell goes on when it closes, as in Jupyter."""

from __future__ import annotations

import asyncio
import contextlib
import json
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect

from ...jupyter.bridge import Packet
from ...kernel.exchange import max_body
from ...tasks import settled, within
from ...text import strict
from ..problems import RETRY_SOON, Problem
from .kernels import GatewayKernel
from .outbox import Outbox, frame_of

MAX_CONNECTIONS = 16  # to one kernel
CLOSE_SECONDS = 2.0

_GONE = (WebSocketDisconnect, RuntimeError, OSError)
CloseFrame = tuple[int, str]  # a close frame's code and reason


async def serve_channels(websocket: WebSocket, kernel: GatewayKernel) -> None:
    if len(kernel.outboxes) >= MAX_CONNECTIONS:
        message = f"This kernel has {MAX_CONNECTIONS} connections already. Close one."
        raise Problem(429, message, "limit_exceeded", RETRY_SOON)
    # All of one cell's output fits, so only a client that falls cells behind is dropped.
    outbox = Outbox(max_body(kernel.bridge.session.settings.limits))
    kernel.outboxes.add(outbox)
    try:
        with contextlib.suppress(*_GONE):
            await websocket.accept()
            code, reason = await _relay(websocket, kernel, outbox)
            fitted = reason.encode(errors="replace")[:123].decode(errors="ignore")
            with contextlib.suppress(asyncio.TimeoutError):
                await within(websocket.close(code, fitted), CLOSE_SECONDS)
    finally:
        kernel.outboxes.remove(outbox)
        outbox.discard()


async def _relay(websocket: WebSocket, kernel: GatewayKernel, outbox: Outbox) -> CloseFrame:
    reading = asyncio.create_task(_read(websocket, kernel, outbox))
    writing = asyncio.create_task(_write(websocket, outbox))
    ends: list[asyncio.Future[Any]] = [reading, writing, outbox.overflowed, kernel.bridge.closed]
    try:
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if outbox.overflowed.done():
            return 1013, "This client fell too far behind the kernel's output. Connect again."
        if reading.done():
            return reading.result()
        outbox.put("")
        await settled(writing, CLOSE_SECONDS)
        if kernel.bridge.has_moved:
            return 1012, "The kernel is moving to another replica. Connect again."
        return 1001, "The kernel has been shut down."
    finally:
        reading.cancel()
        writing.cancel()


async def _write(websocket: WebSocket, outbox: Outbox) -> None:
    with contextlib.suppress(*_GONE):
        while frame := await outbox.take():
            await websocket.send_text(frame)
            await asyncio.sleep(0)  # a write to a fast client never waits, and others need a turn


async def _read(websocket: WebSocket, kernel: GatewayKernel, outbox: Outbox) -> CloseFrame:
    def reply(packet: Packet) -> None:
        kernel.lines.flush()
        outbox.put(frame_of(packet))

    while (event := await websocket.receive())["type"] == "websocket.receive":
        try:
            message = _decode(event.get("text") or event.get("bytes") or "")
            kernel.bridge.receive(message.get("channel") or "shell", message, reply)
        except ValueError as error:
            return 1007, str(error)
        await asyncio.sleep(0)
    return 1000, ""


def _decode(frame: str | bytes) -> Packet:
    try:
        message = json.loads(frame)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        raise ValueError("Each frame must be one Jupyter message as JSON, with no binary buffers.")
    checked: Packet = strict(message)
    return checked
