"""Looks after the checkpoint in progress, so that it never costs the kernel its memory."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable

from .checkpoint_channel import EVICT, CheckpointChannel, refusal
from .frames import Frame
from .memory import FULL, Memory
from .process import KernelProcess
from .reactor import Reactor

# As shares of the limit. A cell that fills memory is held at PAUSE until the checkpoint of the
# state before it is out. If memory still reaches GIVE_UP, the checkpoint's largest variable goes;
# or all of it does, if later cells have taken MOVED_ON, or half of the room that it had.
# A checkpoint that costs less than CHEAP stays: ending it would save no cell, and it may be needed.
PAUSE = 0.7
GIVE_UP = 0.9
MOVED_ON = 0.1
CHEAP = 0.04
SETTLE_SECONDS = 0.3  # for a killed fork's pages to be freed
FOLLOW_SECONDS = 0.02
EVICT_SECONDS = 2.0  # the longest that the kernel is held while an attempt is ended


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
        self._paused = False  # to let the checkpoint out
        self._evicting = False
        self._excused = 0  # OOM kills of earlier checkpoints
        self._examined = 0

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
            if self._channel.writing and not self._reactor.is_due(self._follow):
                self._reactor.after(FOLLOW_SECONDS, self._follow)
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
        self._examine_kills()
        if channel.setback in ("memory", "evicted"):
            why = "memory"
        if channel.writer and channel.writing:
            self._settled_at = time.monotonic() + SETTLE_SECONDS
        self._excused += channel.kills
        self._channel, self._why_closed, self._evicting = None, why, False
        self._reactor.cancel(self._follow)
        self._reactor.ignore(channel.socket.fileno())
        self._send(channel.close(why))
        if self._reactor.is_due(self._resume):
            self._resume()

    def _follow(self) -> None:
        """When an attempt has failed, go on without the variable at fault, or give up."""
        if not (channel := self._channel):
            return
        self._reactor.after(FOLLOW_SECONDS, self._follow)
        if not self.writer:
            return
        if not channel.setback:
            if self._evicting:  # the attempt may have been too young to hear it
                channel.kill(EVICT)
        elif channel.setback == "again" or (channel.setback == "evicted" and not self._moved_on()):
            channel.restart()
            if self._evicting and not self._paused:
                self._resume()
            self._evicting = False
        else:
            self._close("failed")

    def _moved_on(self) -> bool:
        """Whether memory is short because of what has run since the fork."""
        held, limit = self._memory.held(), self._memory.limit
        before = self._held_at_fork or held
        room = max(GIVE_UP * limit - before, CHEAP * limit)
        return held - before > min(room / 2, MOVED_ON * limit)

    def _examine_kills(self) -> int:
        """The number of OOM kills, once it is known which of them hit the checkpoint."""
        kills, channel = self._memory.oom_kills(), self._channel
        is_new = kills > self._examined
        if is_new and channel and self.writer and kills > self._excused + channel.kills:
            channel.wait_for_victim()
        self._examined = kills
        return kills

    def other_kills(self) -> int:
        """How many processes the OOM killer has taken that were not a checkpoint's."""
        kills = self._examine_kills()
        return kills - self._excused - (self._channel.kills if self._channel else 0)

    def excuse(self, kills: int) -> None:
        self._excused += kills

    def hold_cell(self, held: int, in_cell: bool) -> None:
        """Pause a cell that is filling memory. This sends nothing, so it may run during a send."""
        if not self.writer:
            return
        self._held_at_fork = min(self._held_at_fork or held, held)
        limit = self._memory.limit
        growing = held - self._held_at_fork > limit // 50
        if held >= PAUSE * limit and in_cell and growing and self._pause_seconds:
            self._pause(self._pause_seconds)
            self._pause_seconds, self._paused = 0, True

    def free_memory(self, held: int, in_cell: bool) -> bool:
        """Act on a reading of memory. True means that a checkpoint may be why it is so high."""
        self.hold_cell(held, in_cell)
        if self._evicting or time.monotonic() < self._settled_at:
            return True
        if not (channel := self._channel) or not channel.writer:
            return False
        if held < GIVE_UP * (limit := self._memory.limit):
            return True
        cost = self._memory.held_by_forks(self._kernel.pid, channel.writer)
        if cost < CHEAP * limit:
            return held - cost < FULL * limit
        if channel.writing:
            self._evicting = True
            if not self._paused:
                self._pause(EVICT_SECONDS)
            channel.kill(EVICT)
        elif not channel.setback:
            self._settled_at = time.monotonic() + SETTLE_SECONDS
            self._close("memory")
        return True

    def _pause(self, seconds: float) -> None:
        self._signal_kernel(signal.SIGSTOP)
        self._reactor.after(seconds, self._resume)

    def _resume(self) -> None:
        self._paused = self._evicting = False
        self._reactor.cancel(self._resume)
        self._signal_kernel(signal.SIGCONT)

    def _signal_kernel(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._kernel.pid, number)
