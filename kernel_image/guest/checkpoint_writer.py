"""The fork that holds a checkpoint. It has a fork of its own write the variables.

If that one crashes, stalls or is killed for memory, the variable at fault is left out, and another
starts the stream again from the same state.
"""

from __future__ import annotations

import mmap
import os
import random
import resource
import select
import signal
import socket
import time
from typing import Any, NoReturn

from . import pickling
from .checkpoint_channel import EVICT

# The host has the same words.
NO_MEMORY = "too large for the memory that is free"
CRASHED = "saving it crashed"
STALLED = "saving it did not end"

STALL_SECONDS = 3.0  # of computing or sleeping with no progress; waiting for a CPU does not count
ITEM_SECONDS = 90.0  # for an item that makes progress and yet sends nothing

_POLL_SECONDS = 0.25
_ITEM, _STEPS, _BLOCKS, _SENDING, _USED_BEFORE, _LARGEST, _LARGEST_USE, _DONE = range(8)


def _memory_used(usage: resource.struct_rusage) -> int:
    """A measure that only grows. A copied page shows as a fault, a huge one only in the size."""
    return usage.ru_minflt * mmap.PAGESIZE + usage.ru_maxrss * 1024


class _Progress:
    """What the writer is doing, in memory that it shares with its parent."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._shared = memoryview(mmap.mmap(-1, mmap.PAGESIZE)).cast("q")
        self._shared[_ITEM] = self._shared[_LARGEST] = -1
        self._unsent = bytearray()

    # In the writer

    def begin(self, item: int) -> None:
        self.account(resource.getrusage(resource.RUSAGE_SELF))
        self._shared[_ITEM] = item
        self.step()

    def step(self) -> None:
        self._shared[_STEPS] += 1

    def write(self, data: bytes | memoryview) -> None:
        if len(data) < mmap.PAGESIZE and len(self._unsent) < 2**16:
            self._unsent += data
        else:
            self.flush(data)

    def flush(self, data: bytes | memoryview = b"") -> None:
        self._shared[_SENDING] = 1
        self._channel.sendall(self._unsent)
        self._channel.sendall(data)
        self._unsent.clear()
        self._shared[_BLOCKS] += 1
        self._shared[_SENDING] = 0

    def finish(self) -> None:
        self.flush()
        self._shared[_DONE] = 1

    # In its parent

    @property
    def is_done(self) -> bool:
        return bool(self._shared[_DONE])

    def account(self, usage: resource.struct_rusage) -> None:
        shared, used = self._shared, _memory_used(usage)
        if shared[_ITEM] >= 0 and used - shared[_USED_BEFORE] > shared[_LARGEST_USE]:
            shared[_LARGEST], shared[_LARGEST_USE] = shared[_ITEM], used - shared[_USED_BEFORE]
        shared[_USED_BEFORE] = used

    def culprit(self, why: str) -> int:
        """The item to leave out, or -1. The one that met the limit may be small."""
        return self._shared[_LARGEST if why == NO_MEMORY else _ITEM]

    def wait_for_stall(self, pid: int, ended: int) -> bool:
        """False as soon as the writer has ended, which closes the pipe `ended`."""
        shared, exits = self._shared, select.poll()
        exits.register(ended, select.POLLIN)
        steps, place, since, stalled, cpu = -1, (-1, -1), time.monotonic(), 0.0, 0.0
        while not exits.poll(_POLL_SECONDS * 1000):
            state, cpu_now = _state(pid)
            if state == b"Z":  # a process that it started has the pipe too
                break
            if state == b"T":  # forked just as `kill_all` stopped everything, it missed the SIGCONT
                os.kill(pid, signal.SIGCONT)
            stalled += _POLL_SECONDS if state == b"S" else cpu_now - cpu
            if shared[_SENDING] or place != (shared[_ITEM], shared[_BLOCKS]):
                place, since, stalled = (shared[_ITEM], shared[_BLOCKS]), time.monotonic(), 0.0
            if steps != shared[_STEPS]:
                steps, stalled = shared[_STEPS], 0.0
            if stalled >= STALL_SECONDS or time.monotonic() - since >= ITEM_SECONDS:
                return True
            cpu = cpu_now
        return False


def _state(pid: int) -> tuple[bytes, float]:
    """A process's state, and the seconds of CPU that it has used."""
    with open(f"/proc/{pid}/stat", "rb") as stat:
        fields = stat.read().rpartition(b")")[2].split()
    return fields[0], (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def serve(shell: Any, channel: socket.socket, tag: int, random_state: Any) -> None:
    """Write the variables each time that the supervisor asks, until it has worked."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(EVICT, signal.SIG_IGN)
    left_out: dict[int, str] = {}
    # In a quick run of cells the next checkpoint comes first, and this one costs no more.
    while channel.recv(1):
        progress, (ended, alive) = _Progress(channel), os.pipe()
        if not (pid := os.fork()):
            _write(shell, progress, left_out, random_state)
        os.close(alive)
        if stalled := progress.wait_for_stall(pid, ended):
            os.kill(pid, signal.SIGKILL)
        os.close(ended)
        _, status, usage = os.wait4(pid, 0)
        if progress.is_done:
            shell.control.send(b"done %d 0" % tag)
            return
        progress.account(usage)
        code = os.waitstatus_to_exitcode(status)
        why = STALLED if stalled else NO_MEMORY if code in (-EVICT, -signal.SIGKILL) else CRASHED
        killed_by_linux = code == -signal.SIGKILL and not stalled
        if (culprit := progress.culprit(why)) >= 0 and culprit not in left_out:
            left_out[culprit] = why
            word = b"evicted" if why == NO_MEMORY else b"again"
        else:
            word = b"memory" if why == NO_MEMORY else b"failed"
        shell.control.send(b"%s %d %d" % (word, tag, killed_by_linux))


def _write(
    shell: Any, progress: _Progress, left_out: dict[int, str], random_state: Any
) -> NoReturn:
    try:
        signal.signal(EVICT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [EVICT])
        random.setstate(random_state)  # each fork has seeded it anew
        pickling.dump(shell, progress, left_out)
        progress.finish()
    except MemoryError:
        signal.raise_signal(EVICT)
    finally:
        os._exit(0)
