"""Makes one LocalSession look like a Jupyter kernel. It has no transport of its own.

    bridge = Bridge(session, publish)        # on the session's loop
    bridge.receive("shell", message, reply)  # or "control", or "stdin"; it never waits
    bridge.interrupt()
    await bridge.restart()                   # a fresh, empty sandbox; the count starts again
    await bridge.close()                     # ends the lease too

`publish(message)` gets each iopub message, which is for every client. `reply(message)` gets what
is for the sender alone: its shell or control reply, and its cell's `input_request`. Both run on
the loop and must neither block nor raise. A sandbox can print for ever, so a transport bounds what
it holds for a slow client.

A message that goes out is a dict of `channel`, `header`, `parent_header`, `metadata`, `content`,
`msg_id`, `msg_type` and `buffers`. All is JSON but `buffers`, a list of bytes. One that comes in
needs only a `header` with a `msg_type`; if it lacks that, `receive` raises ValueError. Any other
fault in a request gets an error reply.

`state` is "starting", "idle", "busy", "restarting" or "dead", and `last_activity` a UTC datetime.
The future `closed` is done once the bridge is dead: after `close()`, a `shutdown_request` without
`restart`, or a request that found the lease ended. After `leave()` it is done too, and if
`has_moved`, the session goes on in another pool.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from ..errors import Closed, KernelPoolError
from ..kernel import Message
from ..limits import MIB
from ..session import LocalSession
from ..tasks import Tasks, log, resolve
from . import sanitize
from .executor import Executor, failure
from .sanitize import Content

Packet = dict[str, Any]
Send = Callable[[Packet], None]

MAX_QUEUED = 4096
MAX_QUEUED_BYTES = 64 * MIB
INPUT_SECONDS = 300.0


@dataclass
class _Request:
    channel: str
    header: dict[str, Any]
    message: Message
    reply: Send
    size: int = 0
    aborted: bool = False


class Bridge:
    """`input_seconds` is how long one cell may wait at `input()`, on top of its deadline.

    A `managed` bridge is a process that Jupyter watches. It closes when asked to restart, and
    leaves the news of its end to the manager, which knows whether another will follow.
    """

    def __init__(
        self,
        session: LocalSession,
        publish: Send,
        *,
        input_seconds: float = INPUT_SECONDS,
        managed: bool = False,
        language: str | None = None,
    ) -> None:
        self.session = session
        self.state = "starting"
        self.has_moved = False
        self.last_activity = datetime.now(timezone.utc)
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._publish = publish
        self._managed = managed
        self._id = str(uuid.uuid4())
        self._serials = itertools.count()
        self._executor = Executor(session, input_seconds, language)
        self._queue: deque[_Request] = deque()
        self._queued_bytes = 0
        self._arrived = asyncio.Event()
        self._turn = asyncio.Lock()
        self._last_cell: dict[str, Any] = {}  # output between cells goes under it
        self._tasks = Tasks()
        self._restart: asyncio.Task[None] | None = None
        self._worker = self._tasks.spawn(self._work())
        if language is None:  # what another kernel prints between cells comes with its next
            session.slot.listen(self._on_background)

    def receive(self, channel: str, message: Packet, reply: Send) -> None:
        request = _parse(channel, message, reply)
        self.last_activity = datetime.now(timezone.utc)
        kind = request.message.type
        if self.closed.done():
            self._answer(request, failure("Closed", "This kernel has been shut down."))
        elif channel == "stdin":
            if kind == "input_reply":
                self._executor.answer(str(request.message.content.get("value", "")))
        elif channel == "control" or kind in ("shutdown_request", "interrupt_request"):
            self._control(request)
        elif len(self._queue) >= MAX_QUEUED or self._queued_bytes + request.size > MAX_QUEUED_BYTES:
            full = "The kernel's queue is full. Wait for replies before sending more."
            self._answer_at_once(request, failure("LimitExceeded", full))
        else:
            self._queue.append(request)
            self._queued_bytes += request.size
            self._arrived.set()

    def interrupt(self) -> None:
        """SIGINT, as in any notebook. A cell that ignores it is left to its deadline."""
        self._executor.interrupt()

    async def restart(self) -> None:
        """Stop the running cell and abort the queued ones. Raises what `session.reset` does."""
        self._abort_queue()
        self._executor.halt()
        async with self._turn:
            self.session.check_open()
            self.state = "restarting"  # not published: JupyterLab would report a death
            try:
                await self._executor.reset()
            finally:
                self._last_cell = {}
                self._status("starting", {})
                self._status("idle", {})

    async def close(self) -> None:
        await self.session.close()
        await self.leave()

    async def leave(self) -> None:
        """Stop serving a session that has ended, or that sleeps."""
        async with self._turn:  # the running cell ends at once, and still gets its reply
            self._shut_down()

    def close_soon(self) -> None:
        self._tasks.spawn(self.close())

    def leave_soon(self) -> None:
        self._note_move()  # now, as the session may wake again
        self._tasks.spawn(self.leave())

    def _note_move(self) -> None:
        session, closed = self.session, self.session.closed
        is_leaving = session.lifecycle.asleep or session.slot.draining
        goes_on = closed.reason in ("moved", "pool_closed") if closed else is_leaving
        self.has_moved |= goes_on and session.key is not None

    def _shut_down(self) -> None:
        if self.closed.done():
            return
        self._note_move()
        self._worker.cancel()
        while self._queue:
            self._answer_at_once(self._queue.popleft(), {"status": "aborted"})
        if not (self._managed or self.has_moved):
            self._status("dead", {})
        self.state = "dead"
        resolve(self.closed, None)

    # Control

    def _control(self, request: _Request) -> None:
        kind = request.message.type
        if kind == "shutdown_request":
            restart = bool(request.message.content.get("restart"))
            content = {"status": "ok", "restart": restart}
            self._answer_at_once(request, content)
            self._broadcast(request.header, Message("shutdown_reply", content))
            if self._managed or not restart:
                self.close_soon()
            elif not self._restart or self._restart.done():
                self._restart = self._tasks.spawn(self.restart())
        elif kind == "interrupt_request":
            self.interrupt()
            self._answer_at_once(request, {"status": "ok"})
        elif kind == "kernel_info_request":
            self._answer_at_once(request, self._executor.info)
        else:
            self._answer_at_once(request, failure("Unsupported", f"{kind:.60} is not supported."))

    def _answer_at_once(self, request: _Request, content: Content) -> None:
        """Clients wait for the `idle` of every request, but this one does not change `state`."""
        self._broadcast(request.header, Message("status", {"execution_state": "busy"}))
        self._answer(request, content)
        self._broadcast(request.header, Message("status", {"execution_state": "idle"}))
        if self.state == "busy" and request.channel == "shell":
            self._broadcast(self._last_cell, Message("status", {"execution_state": "busy"}))

    # Shell

    async def _work(self) -> None:
        async with self._turn:
            with contextlib.suppress(KernelPoolError, ValueError):  # the first request says it
                await self._executor.fetch_info()
            self.state = "idle"
        while True:
            await self._arrived.wait()
            async with self._turn:
                if self._queue:
                    request = self._queue.popleft()
                    self._queued_bytes -= request.size
                    await self._serve(request)
                else:
                    self._arrived.clear()
            await asyncio.sleep(0)  # a run of aborts has no other pause

    async def _serve(self, request: _Request) -> None:
        message, ended = request.message, False
        is_cell = message.type == "execute_request"
        shown = is_cell and not message.content.get("silent") and not request.aborted

        def emit(output: Message) -> None:
            if output.type == "input_request":
                request.reply(self._packet("stdin", request.header, output))
            else:
                self._broadcast(request.header, output)

        if shown:
            self._last_cell = request.header
        self._status("busy", request.header)
        content: Content = {"status": "aborted"}
        try:
            if not request.aborted:
                header = {"msg_id": request.header.get("msg_id", ""), "msg_type": message.type}
                content = await self._executor.perform(message, emit, header)
        except Exception as error:
            if not isinstance(error, KernelPoolError | ValueError):
                log.exception("failed to serve a Jupyter request")
            ended = isinstance(error, Closed)
            content = failure(type(error).__name__, str(error))
            if shown:
                emit(Message("error", sanitize.published("error", content) or {}))
        if shown and content["status"] == "error" and message.content.get("stop_on_error", True):
            self._abort_queue()
        self._answer(request, content)
        self._status("idle", request.header)
        if ended:
            self._shut_down()

    def _abort_queue(self) -> None:
        for request in self._queue:
            request.aborted = request.message.type == "execute_request"

    def _on_background(self, message: Message) -> None:
        if output := self._executor.sanitized(message):
            self._broadcast(self._last_cell, output)

    # Messages that go out

    def welcome(self, topic: str) -> None:
        """Tell a new subscriber to iopub that it will miss nothing from here on."""
        self._broadcast({}, Message("iopub_welcome", {"subscription": topic}))

    def _answer(self, request: _Request, content: Content) -> None:
        name, _, suffix = request.message.type.rpartition("_")
        if suffix != "request":
            return
        if name == "execute":
            content = {"execution_count": self._executor.count} | content
        reply = Message(f"{name}_reply", content, {"status": content["status"]})
        request.reply(self._packet(request.channel, request.header, reply))

    def _status(self, state: str, parent: dict[str, Any]) -> None:
        if not self.closed.done():
            self.state = state
            self._broadcast(parent, Message("status", {"execution_state": state}))

    def _broadcast(self, parent: dict[str, Any], message: Message) -> None:
        self._publish(self._packet("iopub", parent, message))

    def _packet(self, channel: str, parent: dict[str, Any], message: Message) -> Packet:
        self.last_activity = now = datetime.now(timezone.utc)
        names = {"msg_id": f"{self._id}_{next(self._serials)}", "msg_type": message.type}
        header = names | {
            "session": self._id,
            "username": "kernelpool",
            "date": now.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "version": sanitize.PROTOCOL,
        }
        return {
            **names,
            "channel": channel,
            "header": header,
            "parent_header": parent,
            "metadata": message.metadata,
            "content": message.content,
            "buffers": message.buffers,
        }


def _parse(channel: str, message: object, reply: Send) -> _Request:
    if channel not in ("shell", "control", "stdin"):
        raise ValueError(f"A client sends on shell, control or stdin, not on {channel!r:.40}.")
    parts = message if isinstance(message, dict) else {}
    header = parts.get("header")
    if not (isinstance(header, dict) and isinstance(header.get("msg_type"), str)):
        raise ValueError("A Jupyter message needs a header with a msg_type.")
    content, metadata = (
        part if isinstance(part := parts.get(name), dict) else {}
        for name in ("content", "metadata")
    )
    listed = parts.get("buffers")
    buffers = [
        bytes(buffer)
        for buffer in (listed if isinstance(listed, list) else ())
        if isinstance(buffer, bytes | bytearray | memoryview)
    ]
    # Every output repeats the header, so only the protocol's own fields of it are kept.
    header = {
        name: value.isoformat() if isinstance(value, datetime) else value
        for name in ("msg_id", "msg_type", "session", "username", "date", "version")
        if isinstance(value := header.get(name), str | datetime)
    }
    if sum(map(len, header.values())) > 2048:
        raise ValueError("A Jupyter message's header may hold 2,048 characters.")
    try:
        size = len(json.dumps([content, metadata], default=str)) + sum(map(len, buffers))
    except RecursionError:
        raise ValueError("The message is nested too deeply.") from None
    body = Message(header["msg_type"], content, metadata, buffers)
    return _Request(channel, header, body, reply, size)
