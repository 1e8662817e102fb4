"""Makes a workspace that has no hard cap behave like a disk that is full.

A cell can get past this, as it has the supervisor's uid. So a watcher outside the sandbox backs it.
"""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import signal
from collections.abc import Callable, Iterator

from .disk_usage import FILES_MARGIN, MARGIN, DiskMeter, Usage
from .reactor import Reactor


class DiskWatch:
    def __init__(
        self, root: str, cap: Usage, floor: int, reactor: Reactor, kill: Callable[[], None]
    ) -> None:
        self._meter = DiskMeter(root, inside=True)
        self._cap, self._reactor, self._kill = cap, reactor, kill
        self._floor = floor  # of the disk's free space
        self._file_size = resource.getrlimit(resource.RLIMIT_FSIZE)
        self._full = ""  # "size", "files" or "host", while writes fail
        self._was_full = ""  # since the last report
        # One that took over a workspace past its cap must live, so that files can be removed.
        self._ceiling = self._meter.measure().at_least(cap).plus(MARGIN, FILES_MARGIN)
        self._tick()

    def report(self) -> dict[str, str]:
        """What is full now, and what has been since the last call. A cell has just ended."""
        self.refresh()
        was_full, self._was_full = self._was_full, ""
        return {"full": self._full, "was_full": was_full}

    def refresh(self) -> None:
        if self._meter.may_exceed(self._cap) and (self._meter.changed or self._meter.walking):
            self._meter.measure()
        self._judge()

    def admit(self, size: int) -> None:
        room = self._cap.plus(-size, 0)
        if self._meter.may_exceed(room) and self._meter.measure().exceeds(room):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._judge()

    def _tick(self) -> None:
        over = self._meter.usage.exceeds(self._cap)
        self._meter.advance(limit := self._ceiling if over else self._cap)
        if self._meter.may_exceed(limit.plus(MARGIN // 8, FILES_MARGIN)):
            with _paused():  # among many files, writers would outrun the walk
                self._meter.measure()
                self._judge()
        self._judge()
        if self._meter.usage.exceeds(self._ceiling):
            self._kill()
        else:
            self._reactor.after(self._meter.pause(self._cap, self._floor), self._tick)

    def _judge(self) -> None:
        usage, cap, before = self._meter.usage, self._cap, self._full
        reasons = {
            "size": usage.size > cap.size,
            "files": usage.files > cap.files,
            "host": self._meter.free < self._floor,
        }
        self._full = next((reason for reason, holds in reasons.items() if holds), "")
        if self._full and not before:
            self._was_full = self._full
        if bool(self._full) != bool(before):
            self._limit_writes()

    def _limit_writes(self) -> None:
        """With a soft limit of 0 on a file's size, every write to a file fails with EFBIG."""
        soft, hard = self._file_size
        done: set[int] = set()
        for _ in range(3):  # a child that is forked meanwhile has its parent's old limit
            for pid in _pids() - done:
                done.add(pid)
                with contextlib.suppress(OSError, ValueError):
                    limit = (0 if self._full else soft, hard)
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, limit)


def _pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    """Stop every other process for a moment. One that was stopped already stays so."""
    stopped = set()
    for pid in _pids():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
            if stat.read().rpartition(b")")[2].split()[:1] == [b"T"]:
                stopped.add(pid)
    with contextlib.suppress(OSError):
        os.kill(-1, signal.SIGSTOP)
    try:
        yield
    finally:
        # Children first, so that no shell finds its job stopped.
        for pid in sorted(_pids() - stopped, reverse=True):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGCONT)
