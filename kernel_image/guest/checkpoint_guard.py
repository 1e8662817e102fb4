"""Looks after the checkpoint in progress, so that it never costs the kernel its memory."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable

from .checkpoint_channel import CheckpointChannel, refusal
from .frames import Frame
from .memory import Memory
from .process import KernelProcess
from .reactor import Reactor

# A cell that fills memory is held at PAUSE until the checkpoint of the state before it is out.
# If memory still reaches GIVE_UP, the checkpoint goes.
PAUSE = 0.7
GIVE_UP = 0.88
SETTLE_SECONDS = 0.3  # for a killed fork's pages to be freed


class CheckpointGuard:
    def __init__(
        self, kernel: KernelProcess, memory: Memory, reactor: Reactor, send: Callable[[bytes], None]
    ) -> None:
        self._kernel = kernel
        self._memory = memory
        self._reactor = reactor
        self._send = send
        self._channel: CheckpointChannel | None = None
        self._why_closed = "failed"
        self._pause_seconds = 0.0
        self._held_at_fork = 0
        self._settled_at = 0.0
        self._excused = 0

    @property
    def writer(self) -> int:
        """The pid of the fork that holds a checkpoint, or 0."""
        if not self._channel:
            return 0
        self._channel.read_status()
        return self._channel.writer

    def open(self, tag: int, pause_seconds: float) -> None:
        self._close("failed")
        self._channel = CheckpointChannel(self._kernel.control, tag)
        self._pause_seconds, self._held_at_fork = pause_seconds, 0

    def call(self, call: Frame) -> None:
        if not self._channel or self._channel.tag != call.meta["tag"]:
            self._send(refusal(call, self._why_closed))
        elif call.meta["op"] == "drop":
            self._close("failed")
            self._send(refusal(call, "failed"))
        else:
            self._channel.add(call)
            self._step()

    def _step(self) -> None:
        if not (channel := self._channel):
            return
        self._send(channel.step())
        if channel.events:
            self._reactor.watch(channel.socket.fileno(), self._step, channel.events)
        else:
            self._reactor.ignore(channel.socket.fileno())
        if channel.ended:
            self._close("failed")
        elif self._reactor.is_due(self._resume) and not self.writer:
            self._resume()

    def _close(self, why: str) -> None:
        if not (channel := self._channel):
            return
        if self._memory.oom_kills() > self._excused and self.writer and channel.writer_was_killed():
            self._excused += 1
            why = "memory"
        self._channel, self._why_closed = None, why
        self._reactor.ignore(channel.socket.fileno())
        self._send(channel.close(why))
        if self._reactor.is_due(self._resume):
            self._resume()

    def oom_killed(self) -> bool:
        """Whether the OOM killer has taken anything but a checkpoint."""
        kills = self._memory.oom_kills()
        channel = self._channel
        if kills > self._excused and channel and self.writer and channel.writer_was_killed():
            self._close("memory")
        return kills > self._excused

    def free_memory(self, held: int, in_cell: bool) -> bool:
        """Act on a reading of memory. True means that a checkpoint may be part of that reading."""
        if not self.writer:
            return time.monotonic() < self._settled_at
        self._held_at_fork = self._held_at_fork or held
        limit = self._memory.limit
        growing = held - self._held_at_fork > limit // 50
        if held >= GIVE_UP * limit:
            self._close("memory")
            self._settled_at = time.monotonic() + SETTLE_SECONDS
        elif held >= PAUSE * limit and in_cell and growing and self._pause_seconds:
            self._signal_kernel(signal.SIGSTOP)
            self._reactor.after(self._pause_seconds, self._resume)
            self._pause_seconds = 0
        return True

    def _resume(self) -> None:
        self._reactor.cancel(self._resume)
        self._signal_kernel(signal.SIGCONT)

    def _signal_kernel(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._kernel.pid, number)
