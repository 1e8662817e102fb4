"""The supervisor's end of one kernel or command: its requests, and its output within the caps."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from . import frames
from .frames import Frame
from .outbox import Outbox
from .reactor import Reactor
from .reports import FileReports
from .system import read_available
from .usage import Meter

FLUSH_SECONDS = 0.01  # output waits this long for company, so a small cell is one write
IDLE_FLUSH_SECONDS = 0.1
PIPE_REST_SECONDS = 0.002  # a loop of prints must not wake us for each line
INTERRUPT_SECONDS = 0.05  # a signal sent sooner could arrive before the cell listens for it


class Route(NamedTuple):
    """What a channel needs of the supervisor."""

    reactor: Reactor
    send: Callable[[bytes], None]
    reports: FileReports
    meter: Meter


class Channel:
    """The output of a process. It is gathered by request, and a command is a single request."""

    def __init__(self, route: Route, outbox: Outbox, stdout: int, stderr: int) -> None:
        self._reactor, self._send, self._reports, self._meter = route
        self._outbox = outbox
        self.pipes = {stdout: frames.STDOUT, stderr: frames.STDERR}
        self.request = 0  # the id of the request that is running, if one is
        self.listening = False  # a Jupyter client wants output between cells too
        self._quiet = False  # it is the pool's own, so output keeps waiting for the next cell
        self._wake_pipes()

    @property
    def in_cell(self) -> bool:
        return bool(self.request) and not self._quiet

    def _open_request(self, id: int, meta: dict[str, Any]) -> None:
        self.request, self._quiet = id, meta.get("quiet", False)
        if not (self._quiet or "starting" in meta):
            self._reports.begin(self)
        self._rest_pipes()
        self._flush_soon()

    def _close_request(self) -> tuple[bytes, dict[str, Any]]:
        request, self.request = self.request, 0
        if self._quiet or not request:
            return b"", {}
        self._reactor.cancel(self._flush)
        output, meta = self._outbox.finish()
        meta |= self._meter.end(self)
        with contextlib.suppress(OSError):
            changed, outside = self._reports.end(self)
            if changed:
                rows = frames.dump({"rows": changed})
                output += frames.encode(frames.CHANGES, request, body=rows)
            if outside:
                meta |= {"outside": outside[:3], "outside_count": len(outside)}
        return output, meta

    def end(self, why: dict[str, Any]) -> None:
        """The process has ended. Send the rest of its output, and the cause."""
        self._read_pipes()
        for fd in self.pipes:
            self._reactor.ignore(fd)
        request, self._quiet = self.request, False
        output, meta = self._close_request()
        for action in (self._flush, self._wake_pipes):
            self._reactor.cancel(action)
        self._send(output + frames.encode(frames.DIED, request, why | meta))

    def _read_pipes(self) -> int:
        total = 0
        for fd, kind in list(self.pipes.items()):
            data = read_available(fd, 2**20)
            if data:
                total += len(data)
                self._outbox.add_text(kind, data)
                self._flush_soon()
            elif data is not None:
                self._reactor.ignore(fd)
                del self.pipes[fd]
                os.close(fd)
        return total

    def _on_pipes(self) -> None:
        if self._read_pipes() < 16384:
            self._rest_pipes()

    def _rest_pipes(self, seconds: float = PIPE_REST_SECONDS) -> None:
        for fd in self.pipes:
            self._reactor.ignore(fd)
        self._reactor.after(seconds, self._wake_pipes)

    def _wake_pipes(self) -> None:
        for fd in self.pipes:
            self._reactor.watch(fd, self._on_pipes)

    def _flush_soon(self) -> None:
        if self._outbox.has_ready and not self._reactor.is_due(self._flush):
            if self.in_cell:
                self._reactor.after(FLUSH_SECONDS, self._flush)
            elif self.listening:
                self._reactor.after(IDLE_FLUSH_SECONDS, self._flush)

    def _flush(self) -> None:
        if self.in_cell:
            self._send(self._outbox.take())
        else:
            self._send(self._outbox.finish()[0] + frames.encode(frames.DONE, body=b"{}"))


class KernelChannel(Channel):
    """`stands` says whether a cell's reply may be sent. If it may not, it ends the kernel."""

    def __init__(
        self,
        route: Route,
        outbox: Outbox,
        descriptors: tuple[int, int, int, int],
        max_body: int,
        stands: Callable[[], bool],
        on_broken: Callable[[], None],
    ) -> None:
        self._link, self._acks, stdout, stderr = descriptors
        super().__init__(route, outbox, stdout, stderr)
        self.pid = 0
        self._stands, self._on_broken = stands, on_broken
        self._decoder = frames.Decoder(max_body)
        self._unsent = bytearray()
        self._started = 0.0
        self._interrupted = self._ended = False
        self._reactor.watch(self._link, self._on_link)

    def on_frame(self, frame: Frame) -> None:
        """One from the host."""
        if frame.kind == frames.REQUEST:
            if not frame.meta.get("quiet"):
                self._meter.begin(self)  # first, as the kernel may run before we go on
            self._to_kernel(frames.encode(*frame))
            self._started, self._interrupted = time.monotonic(), False
            self._open_request(frame.id, frame.meta)
        elif frame.kind == frames.INPUT:
            self._to_kernel(frames.encode(*frame))
        elif frame.kind == frames.INTERRUPT and frame.id == self.request:
            age = time.monotonic() - self._started
            self._reactor.after(INTERRUPT_SECONDS - age, self._interrupt)

    def _to_kernel(self, data: bytes) -> None:
        self._unsent += data
        try:
            del self._unsent[: os.write(self._link, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        if self._reactor.watches(self._link):
            wanted = select.POLLIN | (select.POLLOUT if self._unsent else 0)
            self._reactor.watch(self._link, self._on_link, wanted)

    def _interrupt(self) -> None:
        self._interrupted = True
        with contextlib.suppress(OSError):
            if self.pid:
                os.killpg(self.pid, signal.SIGINT)

    def _on_link(self) -> None:
        if self._unsent:
            self._to_kernel(b"")
        data = read_available(self._link)
        if data == b"":
            # Usually the process is exiting, and its status is the better story.
            self._reactor.ignore(self._link)
            self._reactor.after(2, self._on_broken)
        # Whatever was printed before these frames were sent is in the pipes by now.
        self._read_pipes()
        try:
            for frame in self._decoder.feed(data or b""):
                self._on_kernel_frame(frame)
        except (frames.FrameError, LookupError, TypeError, AttributeError):
            self._on_broken()

    def _on_kernel_frame(self, frame: Frame) -> None:
        if frame.kind == frames.SYNC:
            with contextlib.suppress(OSError):
                os.write(self._acks, frame.id.to_bytes(4, "big"))
        elif frame.kind == frames.DONE:
            if frame.id == self.request and not self._ended and self._stands():
                output, meta = self._close_request()
                self._send(output + frames.encode(*frame._replace(meta=frame.meta | meta)))
        elif frame.kind != frames.MESSAGE:
            raise frames.FrameError("not a frame that a kernel sends")
        elif frame.meta["type"] in ("input_request", "execute_input"):
            if self.request:
                self._send(self._outbox.take() + frames.encode(*frame))
        else:
            self._outbox.add_message(frame)
            self._flush_soon()

    def _close_request(self) -> tuple[bytes, dict[str, Any]]:
        self._reactor.cancel(self._interrupt)
        was_cell = self.in_cell
        output, meta = super()._close_request()
        if self._interrupted and was_cell:
            meta["interrupted"] = True
        return output, meta

    def end(self, why: dict[str, Any]) -> None:
        self._ended = True
        for _ in range(8):  # a socket buffer's worth of last messages
            self._on_link()
        self._reactor.ignore(self._link)
        self._reactor.cancel(self._on_broken)
        super().end(why)
