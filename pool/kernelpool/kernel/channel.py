"""The host's end of one process in a sandbox: one request at a time, and the cause of its death."""

from __future__ import annotations

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import LimitExceeded
from ..kernel_image.guest import frames
from ..kernel_image.guest.frames import Frame, FrameError
from ..limits import KIB, Limits, format_size
from ..tasks import resolve, settled
from ..text import encodable
from .exchange import Exchange, Message, max_body

Cause = Literal[
    # Told by the supervisor, which still answers:
    "oom",
    "host_oom",
    "exit",  # the process ended
    "link",  # it closed or garbled its socket to the supervisor
    "disk",  # it went on writing past the cap; the host can find this too
    "stopped",  # as the host asked
    "start",  # a command or a further kernel could not begin; the status is an errno
    # Found by the host:
    "vanished",  # the whole sandbox ended
    "engine",  # the engine went away
    "evicted",  # the engine ended it, and says why
    "protocol",
    "unresponsive",
    "closed",
]
OUTPUT = (frames.STDOUT, frames.STDERR, frames.MESSAGE)
_to_json = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(frozen=True)
class Death:
    cause: Cause
    status: int | None = None  # an exit code, or a signal's number with a minus sign
    detail: str = ""
    idle: bool = False  # no request had reached the kernel
    in_files: int = 0  # the bytes of memory that files held
    thrashing: bool = False
    with_sandbox: bool = False  # a command or a further kernel shares the main kernel's death


class Channel(ABC):
    _told: tuple[Cause, ...] = ("oom", "host_oom", "exit", "link", "disk", "stopped")

    def __init__(self, limits: Limits, refusals: dict[str, None]) -> None:
        self.limits = limits
        self.refusals = refusals  # the proxy's, for the next result
        self.alive = True  # False comes first; `died` follows once the cause is known
        self._loop = asyncio.get_running_loop()
        self.died: asyncio.Future[Death] = self._loop.create_future()
        self._last_id = 0
        self._request: tuple[int, Exchange, Callable[[], None]] | None = None
        self._quiet = False

    @abstractmethod
    def _write(self, frame: bytes) -> None: ...

    @abstractmethod
    async def stop(self) -> Death: ...

    def send(
        self, message: Message, exchange: Exchange, on_end: Callable[[], None], **flags: Any
    ) -> None:
        """Start a request, one at a time. `on_end` is called at its reply or the kernel's death."""
        meta = {"type": message.type} | flags
        if message.metadata:
            meta["metadata"] = message.metadata
        if message.buffers:
            meta["buffers"] = [len(buffer) for buffer in message.buffers]
        # As UTF-8, which is the measure of the limit on code.
        body = b"".join([encodable(_to_json(message.content)).encode(), *message.buffers])
        id = self.next_id()
        frame = frames.encode(frames.REQUEST, id, meta, body)
        room = max_body(self.limits) - 2 * 64 * KIB  # it may travel inside another frame
        if len(body) > room or len(frame) - len(body) > frames.MAX_META:
            raise LimitExceeded(f"A message of {format_size(len(frame))} is too large to send.")
        if self.died.done():
            on_end()
            return
        self._request, self._quiet = (id, exchange, on_end), "quiet" in flags
        self._write(frame)

    async def ask(self, message: Message, seconds: float, **flags: Any) -> Exchange:
        """For a kernel that has run no cell. If there is no reply, it is fit only to destroy."""
        exchange = Exchange(self.limits)
        ended: asyncio.Future[None] = self._loop.create_future()
        self.send(message, exchange, lambda: resolve(ended, None), **flags)
        await settled(ended, seconds)
        return exchange

    def send_input(self, text: str) -> None:
        body = text[: frames.CHUNK].encode(errors="replace")
        self._write(frames.encode(frames.INPUT, body=body))

    def interrupt(self) -> None:
        if self._request:
            self._write(frames.encode(frames.INTERRUPT, self._request[0]))

    def next_id(self) -> int:
        self._last_id = self._last_id % (2**32 - 1) + 1
        return self._last_id

    def _record(self, death: Death) -> None:
        self.alive = False
        if not self.died.done():
            self.died.set_result(death)
            self._on_death()

    def _on_death(self) -> None:
        self._end_request()

    def _end_request(self) -> None:
        request, self._request = self._request, None
        if request:
            request[2]()

    def handle(self, frame: Frame) -> None:
        """One from the sandbox."""
        if frame.kind == frames.DIED and not self.died.done():
            self._died(frame)
        elif self._request and frame.kind in (*OUTPUT, frames.CHANGES, frames.DONE):
            id, exchange, _ = self._request
            if frame.kind == frames.DONE and frame.id != id:
                raise FrameError("a reply to another request")
            exchange.feed(frame)
            if frame.kind == frames.DONE:
                self._end_request()
        else:
            raise FrameError("a frame that nobody asked for")

    def _died(self, frame: Frame) -> None:
        cause, status = frame.meta.get("cause"), frame.meta.get("status", 0)
        if cause not in self._told or type(status) is not int or not -128 < status < 256:
            raise FrameError("a malformed cause of death")
        if self._request:
            self._request[1].feed(frame)
        in_files, thrashing = frame.meta.get("in_files"), frame.meta.get("thrashing") is True
        if type(in_files) is not int or not 0 <= in_files <= self.limits.memory:
            in_files = 0
        self._record(
            Death(cause, status, idle=frame.id == 0, in_files=in_files, thrashing=thrashing)
        )
