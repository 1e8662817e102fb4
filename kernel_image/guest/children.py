"""The commands and further kernels that run beside the main kernel.

Each has a stream of frames of its own, which travels in CHILD frames that carry its id. The host
begins it with OPEN. The answer is OPEN with the pid, and the last frame is DIED.
"""

from __future__ import annotations

import contextlib
import functools
import os
import select
import signal
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from . import frames, shim
from .channel import Channel, KernelChannel, Route
from .config import Config
from .frames import Frame
from .memory import heap_of
from .outbox import Outbox
from .process import Launcher, descendants, kill_descendants
from .system import read_available

STREAM_BYTES_PER_SECOND = 16 * 2**20  # a background command that prints faster has to wait
SETTLE_SECONDS = 3.0  # at most, for a killed process to be reaped, and its memory to be freed
WORTH_KILLING = 0.02  # of the memory limit
MAX_LEFT_OPEN = 16
_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)


class _Command(Channel):
    def __init__(self, route: Route, order: dict[str, Any], started: shim.Shim) -> None:
        self._streams = order["output"] is None
        outbox = Outbox(2**62 if self._streams else order["output"], 0, 0)
        super().__init__(route, outbox, started.stdout, started.stderr)
        self.pid = 0
        self._stdin = started.inputs
        self._unsent = memoryview(b"")
        self._meter.begin(self)
        self._open_request(1, {})

    def on_frame(self, frame: Frame) -> None:
        if frame.kind == frames.DATA:  # the host waits for the ACK before it sends more
            self._unsent = memoryview(frame.body)
            self._write()
        elif frame.kind == frames.CLOSE:
            self._close_stdin()
        elif frame.kind == frames.INTERRUPT and self.pid:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, frame.meta["signal"])

    def _write(self) -> None:
        for fd in self._stdin:
            try:
                while self._unsent:
                    self._unsent = self._unsent[os.write(fd, self._unsent) :]
            except BlockingIOError:
                self._reactor.watch(fd, self._write, select.POLLOUT)
                return
            except OSError:
                pass
            self._reactor.ignore(fd)
        self._send(frames.encode(frames.ACK, meta={"broken": True} if self._unsent else None))

    def _close_stdin(self) -> None:
        while self._stdin:
            self._reactor.ignore(fd := self._stdin.pop())
            os.close(fd)

    def _on_pipes(self) -> None:
        if not self._streams:
            super()._on_pipes()
            return
        size = self._read_pipes()
        self._send(self._outbox.finish()[0])
        self._rest_pipes(max(size / STREAM_BYTES_PER_SECOND, 0.002))

    def end(self, why: dict[str, Any]) -> None:
        self._close_stdin()
        super().end(why)


class _Child:
    def __init__(self, started: shim.Shim, channel: _Command | KernelChannel) -> None:
        self.shim = started
        self.channel = channel
        self.decoder = frames.Decoder(0)
        self.why: dict[str, Any] = {}  # why we have killed it, or why it did not start
        self.status: int | None = None


class Children:
    """`check_memory` looks at the count of OOM kills, and may call `explains` or `end_all`."""

    def __init__(
        self, config: Config, launcher: Launcher, route: Route, check_memory: Callable[[], object]
    ) -> None:
        self._config, self._launcher, self._route = config, launcher, route
        self._reactor = route.reactor
        self._check_memory = check_memory
        self._running: dict[int, _Child] = {}
        self._decoder = frames.Decoder(config["max_body"])
        self._left_open: deque[int] = deque()
        self._settled_at = 0.0
        self._suspects: list[_Child] = []  # they ran at an OOM kill whose victim is not known yet
        self._only_busy: _Child | None = None  # of them

    @property
    def busy(self) -> list[_Child]:
        return [child for child in self._running.values() if child.channel.request]

    def on_frame(self, outer: Frame) -> None:
        for frame in self._decoder.feed(outer.body):
            if frame.kind == frames.OPEN:
                self._start(outer.id, frames.load(frame.body))
            elif not (child := self._running.get(outer.id)):
                pass  # it has just ended
            elif frame.kind == frames.STOP:
                self._stop(child, "stopped")
            else:
                child.channel.on_frame(frame)

    def _send(self, id: int, data: bytes) -> None:
        for at in range(0, len(data), frames.CHUNK):
            self._route.send(frames.encode(frames.CHILD, id, body=data[at : at + frames.CHUNK]))

    def _start(self, id: int, order: dict[str, Any]) -> None:
        config, route = self._config, self._route._replace(send=functools.partial(self._send, id))
        try:
            started = shim.start(order, config, self._launcher)
        except OSError as error:
            route.send(frames.encode(frames.DIED, 0, {"cause": "start", "status": error.errno}))
            return
        channel: _Command | KernelChannel
        if "language" in order:
            channel = KernelChannel(
                route,
                Outbox(config["output"], config["rich_output"], config["max_outputs"]),
                (started.inputs[0], started.inputs[1], started.stdout, started.stderr),
                config["max_body"],
                stands=lambda: self._stands(child),
                on_broken=lambda: self._stop(child, "link"),
            )
        else:
            channel = _Command(route, order, started)
        self._running[id] = child = _Child(started, channel)
        self._reactor.watch(started.status, lambda: self._read_status(id, child))

    def _read_status(self, id: int, child: _Child) -> None:
        if (data := read_available(child.shim.status)) == b"":
            self._reactor.ignore(child.shim.status)
        with contextlib.suppress(frames.FrameError, LookupError, TypeError, ValueError):
            for frame in child.decoder.feed(data or b""):
                if frame.kind == frames.DIED:
                    child.status = int(frame.meta["status"])
                elif "errno" in frame.meta:
                    child.why = {"cause": "start", "status": int(frame.meta["errno"])}
                elif not child.channel.pid:
                    child.channel.pid = int(frame.meta["pid"])
                    self._send(id, frames.encode(*frame))

    def _stop(self, child: _Child, cause: str) -> None:
        """It ends when its shim has been reaped."""
        if not child.why:
            child.why = {"cause": cause}
            os.kill(child.shim.pid, signal.SIGSTOP)  # it may be about to start the command
            kill_descendants(child.shim.pid)
            os.kill(child.shim.pid, signal.SIGKILL)

    def reaped(self, pid: int, status: int) -> None:
        for id, child in list(self._running.items()):
            if child.shim.pid != pid:
                continue
            self._read_status(id, child)
            if child.status is not None:
                status = child.status
            elif child.channel.pid and not child.why:  # something has killed the shim alone
                with contextlib.suppress(OSError):
                    os.killpg(child.channel.pid, signal.SIGKILL)
                status = -signal.SIGKILL
            child.why = child.why or {"cause": "exit", "status": status}
            self._check_memory()
            was_killed = status in _KILLED
            if child.why["cause"] == "exit" and (
                self._is_victim(child, was_killed) or (was_killed and self.is_freeing)
            ):
                child.why = {"cause": "oom"}
            if child.why["cause"] == "oom" and child in self._suspects:
                self._suspects = []
            if id in self._running:
                self._end(id, child.why)

    def end_all(self) -> None:
        """They have been killed with the main kernel, whose cause of death is theirs."""
        for id, child in list(self._running.items()):
            child.why = {"cause": "sandbox"}
            self._end(id, child.why)

    def _end(self, id: int, why: dict[str, Any]) -> None:
        child = self._running.pop(id)
        child.channel.end(why)
        self._reactor.ignore(child.shim.status)
        for fd in (child.shim.status, *child.shim.inputs):
            os.close(fd)
        # What it has left running must not get SIGPIPE when it prints.
        for fd in child.channel.pipes:
            self._left_open.append(fd)
            self._reactor.watch(fd, functools.partial(self._discard, fd))
        while len(self._left_open) > MAX_LEFT_OPEN:
            self._close(self._left_open[0])

    def _discard(self, fd: int) -> None:
        if read_available(fd) == b"":
            self._close(fd)

    def _close(self, fd: int) -> None:
        self._left_open.remove(fd)
        self._reactor.ignore(fd)
        os.close(fd)

    # Memory

    @property
    def is_freeing(self) -> bool:
        """One was killed a moment ago, and may still hold its memory."""
        return time.monotonic() < self._settled_at

    def free_memory(self, exhausted: bool) -> None:
        """If memory is exhausted, kill the largest child, if that is worth it."""
        if not exhausted:
            self._settled_at = 0
        elif not self.is_freeing:
            sizes = {c: heap_of(descendants(c.shim.pid)) for c in self._running.values()}
            largest = max(sizes, key=sizes.__getitem__, default=None)
            if largest and sizes[largest] >= WORTH_KILLING * self._config["memory"]:
                self._stop(largest, "oom")
                self._settled_at = time.monotonic() + SETTLE_SECONDS

    def explains(self, kills: int, in_cell: bool) -> bool:
        """Whether the OOM killer's victims were ours. It takes ours first, and names nobody.

        A cell of the main kernel that has lost a worker would hang, so beside one, each child
        explains a single kill.
        """
        candidates = len(self._running) + self.is_freeing
        if not candidates or (in_cell and kills > candidates):
            return False
        if not self.is_freeing:
            self._suspects, busy = list(self._running.values()), self.busy
            self._only_busy = busy[0] if len(busy) == 1 else None
            self._reactor.after(SETTLE_SECONDS, self._blame)
        self._settled_at = time.monotonic() + SETTLE_SECONDS
        return True

    def _is_victim(self, child: _Child, was_killed: bool = False) -> bool:
        return child in self._suspects and (was_killed or child is self._only_busy)

    def _blame(self) -> None:
        """No child has ended of the kill, so the victim was a process that one had started."""
        for child in filter(self._is_victim, self._suspects):
            self._stop(child, "oom")
        self._suspects = []

    def _stands(self, child: _Child) -> bool:
        self._check_memory()
        if not child.why and self._is_victim(child):
            self._stop(child, "oom")
        return not child.why
