"""The host's end of the connections that a sandbox opens: to a tool, or through the proxy."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from ..kernel_image.guest import frames
from ..kernel_image.guest.frames import Frame, FrameError
from ..limits import MAX_TUNNELS, TUNNELS_PER_SECOND
from ..tasks import log

Service = Callable[["Tunnel"], Coroutine[Any, Any, None]]


class Tunnel:
    """One task reads and one writes. When the sandbox closes it, its service is cancelled."""

    def __init__(self, id: int, send: Callable[[bytes], None]) -> None:
        self.peer_closed = False
        self.closed = False
        self._id = id
        self._send = send
        self._unread: deque[bytes] = deque()
        self._ended = False
        self._credit = frames.TUNNEL_WINDOW
        self._readable, self._writable = asyncio.Event(), asyncio.Event()

    async def read(self) -> bytes:
        """b"" at the end of its input."""
        while not self._unread and not self._ended:
            self._readable.clear()
            await self._readable.wait()
        if not self._unread:
            return b""
        self._send(frames.encode(frames.ACK, self._id))
        return self._unread.popleft()

    async def write(self, data: bytes) -> None:
        for start in range(0, len(data), frames.TUNNEL_CHUNK):
            await self._write(data[start : start + frames.TUNNEL_CHUNK])

    async def write_end(self) -> None:
        await self._write(b"")

    async def _write(self, chunk: bytes) -> None:
        while not self._credit:
            self._writable.clear()
            await self._writable.wait()
        self._credit -= 1
        self._send(frames.encode(frames.DATA, self._id, body=chunk))

    def close(self) -> None:
        self.closed = True
        self._send(frames.encode(frames.CLOSE, self._id))

    def feed(self, frame: Frame) -> None:
        if self.peer_closed:
            raise FrameError("a frame on a tunnel that it had closed")
        if frame.kind == frames.CLOSE:
            self.peer_closed = True
        elif frame.kind == frames.ACK:
            if self._credit >= frames.TUNNEL_WINDOW:
                raise FrameError("an acknowledgement of nothing")
            self._credit += 1
            self._writable.set()
        else:
            too_much = len(self._unread) >= frames.TUNNEL_WINDOW
            if self._ended or too_much or len(frame.body) > frames.TUNNEL_CHUNK:
                raise FrameError("more on a tunnel than it may")
            self._ended = not frame.body
            if frame.body:
                self._unread.append(frame.body)
            self._readable.set()


class Tunnels:
    def __init__(self, send: Callable[[bytes], None]) -> None:
        self.services: dict[str, Service] = {}
        self._send = send
        self._open: dict[int, tuple[Tunnel, asyncio.Task[None]]] = {}
        self._next_start = 0.0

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
        # A second's worth may start at once. After that they are held back, not refused.
        now = time.monotonic()
        self._next_start = max(self._next_start, now - 1) + 1 / TUNNELS_PER_SECOND
        tunnel, delay = Tunnel(id, self._send), self._next_start - now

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
