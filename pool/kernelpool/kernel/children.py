"""The commands and further kernels of one sandbox. guest/children.py is the other end."""

from __future__ import annotations

import asyncio
import errno
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..errors import LimitExceeded
from ..kernel_image.guest import frames
from ..kernel_image.guest.frames import Frame, FrameError
from ..limits import MAX_CHILDREN, MAX_TUNNELS, Limits
from ..tasks import resolve, settled
from .channel import Channel, Death
from .exchange import Exchange

if TYPE_CHECKING:
    from .connection import Kernel

ANSWER_SECONDS = 30.0
_STREAMS = {frames.STDOUT: "stdout", frames.STDERR: "stderr"}
# Linux's numbers, which are not every host's.
_NO_FOLDER = {2: errno.ENOENT, 13: errno.EACCES, 20: errno.ENOTDIR, 40: errno.ELOOP}
_NO_FOLDER |= {36: errno.ENAMETOOLONG}
_TOO_LONG, _NO_MEMORY, _NO_FILES = 7, 12, 24


def max_children(limits: Limits) -> int:
    """Each takes up to five of the supervisor's descriptors, which must not run out."""
    return max(1, min(MAX_CHILDREN, (limits.open_files - 44 - MAX_TUNNELS) // 5))


class Child(Channel):
    """A further kernel. `order` is what guest/shim.py takes."""

    _told = (*Channel._told, "start")  # noqa: SLF001 - its own base class

    def __init__(self, main: Kernel, order: dict[str, Any]) -> None:
        super().__init__(main.limits, main.refusals)
        if len(main.children) >= (most := max_children(main.limits)):
            raise LimitExceeded(
                f"A session can run {most} commands and further kernels at once. "
                "Wait for one to end, or kill it."
            )
        self.main = main
        self.pid = 0
        self._was_idle: bool | None = None  # as the supervisor ended it with the main kernel
        self._id, self._cwd = main.next_id(), order["cwd"]
        self._answered: asyncio.Future[None] = self._loop.create_future()
        main.children[self._id] = self
        self._write(frames.encode(frames.OPEN, body=frames.dump(order)))
        if main.died.done():
            self.end_with_sandbox()

    def _write(self, frame: bytes) -> None:
        if not self.died.done():
            self.main.to_child(self._id, frame)

    async def started(self) -> None:
        """Wait until it has a pid, or has ended. This raises if it could not be started."""
        try:
            await self._insist(self._answered)
        except asyncio.CancelledError:
            self.kill()
            raise
        if self.died.done() and (death := self.died.result()).cause == "start":
            raise self._start_error(death.status or 0)

    def _start_error(self, number: int) -> Exception:
        if code := _NO_FOLDER.get(number):
            return OSError(code, f"{os.strerror(code)} (cwd must be a folder)", self._cwd)
        why = {
            _TOO_LONG: "its arguments and environment are too long. Put data in a file",
            _NO_MEMORY: "the sandbox is out of memory",
            _NO_FILES: f"the sandbox allows {self.limits.open_files} open files",
        }.get(number, f"the sandbox allows {self.limits.pids} processes and threads. End some")
        return LimitExceeded(f"No process could be started: {why}.")

    async def _insist(self, answer: asyncio.Future[Any]) -> None:
        if not await settled(answer, ANSWER_SECONDS):
            self.main.condemn(Death("unresponsive"))

    def kill(self) -> None:
        """Kill it and all its descendants."""
        if self.alive:
            self.alive = False
            self._write(frames.encode(frames.STOP))

    async def stop(self) -> Death:
        self.kill()
        await self._insist(self.died)
        return self.died.result()

    def end_with_sandbox(self) -> None:
        idle = self._was_idle
        if idle is None:  # a supervisor that still answers had not heard of it
            idle = self.main.answers or not self._request
        self._record(replace(self.main.died.result(), idle=idle, with_sandbox=True))

    def handle(self, frame: Frame) -> None:
        if frame.kind == frames.OPEN and not self.pid:
            if type(pid := frame.meta.get("pid")) is not int or not 0 < pid < 2**31:
                raise FrameError("a malformed pid")
            self.pid = pid
            resolve(self._answered, None)
        elif frame.kind == frames.DIED and frame.meta.get("cause") == "sandbox":
            self.alive, self._was_idle = False, frame.id == 0  # the cause comes next
            if self._request:
                self._request[1].feed(frame)
        else:
            super().handle(frame)

    def _on_death(self) -> None:
        del self.main.children[self._id]
        resolve(self._answered, None)
        super()._on_death()


class Command(Child):
    """`on_bytes` gets each piece of output, and raises FrameError if there is too much."""

    def __init__(
        self, main: Kernel, order: dict[str, Any], on_bytes: Callable[[str, bytes], None]
    ) -> None:
        self._written: asyncio.Future[bool] | None = None
        super().__init__(main, order)
        self.exchange = Exchange(main.limits)  # for its files, and what the cap took
        self._request = (1, self.exchange, lambda: None)
        self._on_bytes = on_bytes

    def write(self, data: bytes) -> asyncio.Future[bool]:
        """One piece at a time. The answer, once the pipe has it, is False if nothing reads it."""
        self._written = self._loop.create_future()
        if self.died.done():
            self._written.set_result(False)
        self._write(frames.encode(frames.DATA, body=data))
        return self._written

    def close_stdin(self) -> None:
        self._write(frames.encode(frames.CLOSE))

    def signal(self, number: int) -> None:
        self._write(frames.encode(frames.INTERRUPT, meta={"signal": number}))

    def handle(self, frame: Frame) -> None:
        if frame.kind in _STREAMS:
            self._on_bytes(_STREAMS[frame.kind], frame.body)
        elif frame.kind == frames.ACK and self._written:
            resolve(self._written, not frame.meta)
        elif frame.kind in (frames.MESSAGE, frames.DONE):
            raise FrameError("a message from a command")
        else:
            super().handle(frame)

    def _on_death(self) -> None:
        if self._written:
            resolve(self._written, False)
        super()._on_death()
