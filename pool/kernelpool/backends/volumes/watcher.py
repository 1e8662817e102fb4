"""A program that watches one workspace from outside its sandboxes, and holds it between them.

It runs no user's code, and no cell can reach it. It runs after the guest's disk_usage.py, in the
same namespace, with only the standard library. At the end of its input it exits, and the workspace
goes: it removes its own folder, and an engine removes the volume with its container.

    owner          watcher
               <-  "ready" and the disk's free bytes
    "?"        ->  "ok"
               <-  a breach: "size", "files", "reserve", "host" or "again"
    "!"        ->  "ok", once it has measured what the sandbox left, and is watching again
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import subprocess
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ...kernel_image.guest.disk_usage import FILES_MARGIN, MARGIN, UNCOUNTABLE, DiskMeter, Usage

_SLACK = 64 * 2**20
_CLONE_NEWUSER = 0x10000000


class Judge:
    """Each limit here lies beyond the supervisor's, so a cell that meets one has got past those."""

    def __init__(self, root: str, cap: Usage, reserve: int) -> None:
        self.meter = DiskMeter(root, inside=False)
        self._cap, self._reserve = cap, reserve
        self._usual = self._ceiling = cap.plus(2 * MARGIN, 2 * FILES_MARGIN)
        self._usual_floor = self._floor = reserve + MARGIN // 2
        self._size_when_short: int | None = None  # as the disk came near its reserve
        self._warned = False

    @property
    def pause(self) -> float:
        return self.meter.pause(self._ceiling, self._reserve + 2 * MARGIN)

    def step(self) -> str:
        """The breach, if there is one now."""
        meter, limit = self.meter, self._ceiling
        near = meter.free < self._reserve + 2 * MARGIN
        if near:
            base = self._size_when_short
            limit = limit._replace(size=0 if base is None else min(base + _SLACK, limit.size))
        else:
            self._size_when_short, self._floor = None, self._usual_floor
        if meter.advance(limit, self._ceiling) and (breach := self._weigh(near)):
            return self._blame() or breach
        # A walk misses the files that have no name, so at last every sandbox on the disk ends.
        return "host" if meter.free < self._floor else ""

    def _blame(self) -> str:
        again, self._warned = self._warned or self.meter.usage.size == UNCOUNTABLE, True
        return "again" if again else ""

    def _weigh(self, near: bool) -> str:
        usage = self.meter.usage
        if usage.exceeds(self._ceiling):
            return "size" if usage.size > self._ceiling.size else "files"
        if not near:
            if not usage.exceeds(self._cap):
                self._ceiling, self._warned = self._usual, False
        elif self._size_when_short is None:
            self._size_when_short = usage.size
        elif usage.size > self._size_when_short + _SLACK:
            return "reserve" if self.meter.free < self._reserve + MARGIN else ""
        return ""

    def resume(self, breach: str) -> str:
        """The next sandbox may keep what the last one left, and add next to nothing."""
        before = self.meter.usage.size if self._size_when_short is None else self._size_when_short
        usage = self.meter.measure()
        if usage.size != UNCOUNTABLE:
            self._ceiling = self._usual.at_least(usage.plus(_SLACK, FILES_MARGIN))
        self._size_when_short = usage.size
        self._floor = min(self._usual_floor, self.meter.free - _SLACK)
        # Only now is it known whether this workspace had a part in filling the disk.
        return self._blame() if breach == "host" and usage.size > before + _SLACK else ""


def watch(root: str, uid: int, size: int, files: int, reserve: int, heartbeat: int = 0) -> None:
    os.chown(root, uid, uid)
    judge, breach, heard_at = Judge(root, Usage(size, files), reserve), "", time.monotonic()
    judge.meter.measure()
    os.write(1, b"ready %d\n" % judge.meter.free)
    while not heartbeat or time.monotonic() - heard_at < heartbeat:
        if select.select([0], [], [], 1 if breach else judge.pause)[0]:
            if not (request := os.read(0, 1)):
                return
            if request == b"!" and (breach := judge.resume(breach)):
                os.write(1, f"{breach}\n".encode())
            heard_at = time.monotonic()
            os.write(1, b"ok\n")
        if not breach and (breach := judge.step()):
            os.write(1, f"{breach}\n".encode())


def hold(folder: str, id_maps: list[list[str]], watching: dict[str, int] | None) -> None:
    """Watch a folder of this machine's, and then remove it. With no `watching`, only remove it."""
    # A service manager signals every process, while the owner may still be saving sessions.
    for ignored in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(ignored, signal.SIG_IGN)
    if id_maps:
        _enter_user_namespace(id_maps)
    if watching:
        os.mkdir(folder, 0o700)
    # Held until we exit, however we exit. A sweep leaves a locked folder alone.
    fcntl.flock(os.open(folder, os.O_RDONLY | os.O_NOFOLLOW), fcntl.LOCK_EX | fcntl.LOCK_NB)
    try:
        if watching:
            os.mkdir(f"{folder}/files", 0o755)
            watch(f"{folder}/files", **watching)
    finally:
        # After the owner's death its sandbox may go on writing for a moment.
        for _ in range(100):
            if not subprocess.call(["rm", "-rf", "--", folder], stderr=subprocess.DEVNULL):
                break
            time.sleep(0.1)


def _enter_user_namespace(id_maps: list[list[str]]) -> None:
    """Without root, only the root of a namespace that maps the cells' ids may touch their files."""
    unshared, tell = os.pipe()
    if not (helper := os.fork()):
        failed = True
        with contextlib.suppress(OSError):
            os.close(tell)
            os.read(unshared, 1)
            target = str(os.getppid())
            failed = any(subprocess.call([tool, target, *ids]) for tool, *ids in id_maps)
        os._exit(failed)
    refused = ctypes.CDLL(None).unshare(_CLONE_NEWUSER)
    os.close(tell)
    if os.waitpid(helper, 0)[1] or refused:
        raise OSError("it could not make a user namespace")
