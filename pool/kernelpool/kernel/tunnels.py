"""The host's end of the connections that a sandbox opens: to a tool, or through the proxy."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ..kernel_image.guest import frames
from ..kernel_image.guest.frames import Frame, FrameError
from ..limits import MAX_TUNNELS, TUNNELS_PER_SECOND
from ..tasks import log

T = TypeVar("T")

Service = Callable[["Tunnel"], Coroutine[Any, Any, None]]


class RateLimiter:
    """A rate. A second's worth may go at once; what is more is held back, not refused."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._due = -math.inf

    def delay(self, amount: int = 1) -> float:
        now = time.monotonic()
        self._due = max(self._due, now - 1) + amount / self._per_second
        return max(self._due - now, 0)


async def run_in_slot(slots: asyncio.Semaphore, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """For work on a thread, which cannot be stopped: given up, it keeps its slot until it ends."""

    def release(task: asyncio.Task[T]) -> None:
        slots.release()
        if not task.cancelled():
            task.exception()  # nobody may be left to take it

    await slots.acquire()
    running = asyncio.get_running_loop().create_task(work())
    running.add_done_callback(release)
    return await asyncio.shield(running)


class Tunnel:
    """One task reads and one writes. When the sandbox closes it, its service is cancelled."""

    def __init__(self, id: int, send: Callable[[bytes], None]) -> None:
        self.peer_closed = False
        self.closed = False
        self._id = id
        self._send = send
        self._unread: asyncio.Queue[bytes] = asyncio.Queue()
        self._ended = False
        self._unacknowledged: asyncio.Queue[None] = asyncio.Queue(frames.TUNNEL_WINDOW)

    async def read(self) -> bytes:
        """b"" at the end of its input."""
        if self._ended and self._unread.empty():
            return b""
        if data := await self._unread.get():
            self._emit(frames.ACK)
        return data

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), frames.TUNNEL_CHUNK):
            await self._unacknowledged.put(None)
            self._emit(frames.DATA, data[start : start + frames.TUNNEL_CHUNK])

    def close(self) -> None:
        self._emit(frames.CLOSE)
        self.closed = True

    def _emit(self, kind: int, body: bytes = b"") -> None:
        if not self.closed:  # the guest has forgotten the id, and a service's task may be late
            self._send(frames.encode(kind, self._id, body=body))

    def feed(self, frame: Frame) -> None:
        if self.peer_closed:
            raise FrameError("a frame on a tunnel that it had closed")
        if frame.kind == frames.CLOSE:
            self.peer_closed = True
        elif frame.kind == frames.ACK:
            if self._unacknowledged.empty():
                raise FrameError("an acknowledgement of nothing")
            self._unacknowledged.get_nowait()
        else:
            too_much = self._unread.qsize() >= frames.TUNNEL_WINDOW
            if self._ended or too_much or len(frame.body) > frames.TUNNEL_CHUNK:
                raise FrameError("more on a tunnel than it may")
            self._ended = not frame.body
            self._unread.put_nowait(frame.body)


class Tunnels:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self.services: dict[str, Service] = {}
        self._send = send
        self._open: dict[int, tuple[Tunnel, asyncio.Task[None]]] = {}
        self._limiter = RateLimiter(TUNNELS_PER_SECOND)

    def feed(self, frame: Frame) -> None:
        if frame.kind == frames.OPEN:
            if frame.id in self._open or len(self._open) >= MAX_TUNNELS:
                raise FrameError("more tunnels than it may open")
            self._start(frame.id, str(frame.meta.get("service")))
        elif frame.id in self._open:
            tunnel, task = self._open[frame.id]
            tunnel.feed(frame)
            if tunnel.peer_closed and tunnel.closed:
                del self._open[frame.id]
            elif tunnel.peer_closed:
                task.cancel()
        else:
            raise FrameError("a frame on a tunnel that is not open")

    def _start(self, id: int, name: str) -> None:
        tunnel, now, delay = Tunnel(id, self._send), time.monotonic(), self._limiter.delay()

        async def serve() -> None:
            if delay > 0:
                await asyncio.sleep(delay)
            if service := self.services.get(name):
                await service(tunnel)

        def finish(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                log.error("a tunnel's service failed", exc_info=error)
            # One that is opened and closed at once must not get round the rate.
            task.get_loop().call_later(max(now + delay - time.monotonic(), 0), release)

        def release() -> None:
            tunnel.close()
            if tunnel.peer_closed:
                self._open.pop(id, None)

        task = asyncio.get_running_loop().create_task(serve())
        task.add_done_callback(finish)
        self._open[id] = (tunnel, task)

    def close(self) -> None:
        self.services = {}
        for _, task in self._open.values():
            task.cancel()
