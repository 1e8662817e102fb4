"""Measures a workspace on disk. The supervisor uses it, and so does the watcher outside.

A walk costs as much as there are files. But a workspace cannot grow by more than its disk's free
space falls, and that is one system call, so a walk is due only when the fall could pass a limit.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import time
from collections.abc import Generator, Iterator
from typing import NamedTuple

#: Writes fail at the cap, the kernel is killed one margin past it, and the sandbox two past it.
MARGIN = 256 * 2**20
FILES_MARGIN = 10_000
UNCOUNTABLE = 2**62

SLICE_SECONDS = 0.005
# The next look comes before anything could have used up the room at these rates.
_BYTES_A_SECOND, _FILES_A_SECOND = 8 * 2**30, 200_000
_SOONEST, _SOONEST_AT_REST, _LATEST = 0.01, 0.05, 1.0
# Others may free space as fast as the workspace takes it, so any change earns a walk in time.
_ROUTINE_SHARE = 0.03
_LONG_PATH = 2048
_OPEN_TO_OWNER = stat.S_IRUSR | stat.S_IXUSR


class Usage(NamedTuple):
    size: int  # the bytes of its blocks, so a hole counts for nothing
    files: int

    def exceeds(self, limit: Usage) -> bool:
        return self.size > limit.size or self.files > limit.files

    def plus(self, size: int, files: int) -> Usage:
        return Usage(self.size + size, self.files + files)

    def at_least(self, other: Usage) -> Usage:
        return Usage(max(self.size, other.size), max(self.files, other.files))


def seconds_to_fill(room: int) -> float:
    return min(room / _BYTES_A_SECOND, _LATEST)


class DiskMeter:
    def __init__(self, root: str, *, inside: bool) -> None:
        """`inside` a sandbox, it also looks for deleted files, and opens folders that are shut."""
        self.usage = Usage(0, 0)
        self.free = 0
        self._falling = False
        self.changed = True  # the disk has, since the last walk began
        self._root, self._inside = root, inside
        self._fall = Usage(0, 0)
        self._last: Usage | None = None
        self._walk: Generator[None, None, None] | None = None
        self._routine_at = self._cost = 0.0

    @property
    def walking(self) -> bool:
        return self._walk is not None

    def pause(self, limit: Usage, floor: int) -> float:
        """How long to wait before the next `advance`. `floor` is the least free space allowed."""
        if self._walk:
            return 0
        most = self.usage.plus(*self._fall)
        room = min(limit.size - most.size, self.free - floor)
        seconds = min(seconds_to_fill(room), (limit.files - most.files) / _FILES_A_SECOND)
        return max(seconds, _SOONEST if self._falling else _SOONEST_AT_REST)

    def may_exceed(self, limit: Usage) -> bool:
        """Look at the free space. Returns whether the workspace could be over `limit` by now."""
        space = os.statvfs(self._root)
        self.free = space.f_bavail * space.f_frsize
        now = Usage(space.f_bfree * space.f_frsize, space.f_ffree)
        last, self._last = self._last or now, now
        self._falling = last.exceeds(now)
        self.changed |= now != last
        self._fall = self._fall.plus(max(last.size - now.size, 0), max(last.files - now.files, 0))
        return self.usage.plus(*self._fall).exceeds(limit)

    def advance(self, limit: Usage, enough: Usage | None = None) -> bool:
        """Do a slice of a walk, if one is due. Returns whether one has just ended.

        A walk ends early once it has counted more than `enough`.
        """
        urgent = self.may_exceed(limit)
        if not self._walk and self.changed and (urgent or time.monotonic() >= self._routine_at):
            self._begin(enough)
        return self._continue(SLICE_SECONDS)

    def measure(self) -> Usage:
        """Walk it all now."""
        self.may_exceed(self.usage)
        self._begin(None)
        self._continue(float("inf"))
        return self.usage

    def _begin(self, enough: Usage | None) -> None:
        if self._walk:
            self._walk.close()
        self._walk, self._cost, self.changed = self._count(enough), 0.0, False

    def _continue(self, seconds: float) -> bool:
        if not self._walk:
            return False
        started = time.monotonic()
        for _ in self._walk:
            if time.monotonic() - started > seconds:
                break
        else:
            self._walk = None
        self._cost += time.monotonic() - started
        self._routine_at = time.monotonic() + self._cost / _ROUTINE_SHARE
        return not self._walk

    def _count(self, enough: Usage | None) -> Generator[None, None, None]:
        counted_fall, size, files = self._fall, 0, 0
        linked: set[int] = set()
        try:
            with contextlib.closing(_entries(self._root, unlock=self._inside)) as entries:
                for info in entries:
                    files += 1
                    if info.st_ino not in linked:
                        size += info.st_blocks * 512
                    if info.st_nlink > 1:
                        linked.add(info.st_ino)
                    if enough and size > enough.size:
                        break
                    if not files % 64:
                        yield
            if self._inside:
                size += sum(dict(_deleted(self._root)).values())
        except _TooDeep:
            size = UNCOUNTABLE
        self.usage = Usage(size, files)
        self._fall = self._fall.plus(-counted_fall.size, -counted_fall.files)


def mounts_under(root: str) -> set[str]:
    """The pool's `mounts` there. They may be on the same disk, so st_dev does not tell them."""
    with open("/proc/self/mounts", "rb") as table:
        escaped = [line.split()[1] for line in table]
    paths = (os.fsdecode(each.decode("unicode_escape").encode("latin-1")) for each in escaped)
    return {path for path in paths if path.startswith(f"{root}/")}


class _TooDeep(Exception):
    """Each 2 KiB of a path takes a descriptor, and they have run out."""


def _entries(root: str, *, unlock: bool) -> Generator[os.stat_result, None, None]:
    """Of everything under `root`, however long its path."""
    mounts = mounts_under(root)
    # A folder to enter, or what to undo once all that is under a folder has been seen.
    pending: list[tuple[str, int] | contextlib.ExitStack] = [(root, os.stat(root).st_mode)]
    try:
        while pending:
            if isinstance(item := pending.pop(), contextlib.ExitStack):
                with contextlib.suppress(OSError):
                    item.close()
                continue
            path, mode = item
            try:
                if unlock and ~mode & _OPEN_TO_OWNER:
                    os.chmod(path, mode | _OPEN_TO_OWNER)
                    pending.append(undo := contextlib.ExitStack())
                    undo.callback(_lock_again, path, mode)
                if len(os.fsencode(path)) > _LONG_PATH:
                    anchor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                    pending.append(undo := contextlib.ExitStack())
                    undo.callback(os.close, anchor)
                    path = f"/proc/self/fd/{anchor}"
                with os.scandir(path) as listing:
                    for entry in listing:
                        try:
                            info = entry.stat(follow_symlinks=False)
                        except OSError:
                            continue
                        if entry.path not in mounts:
                            if stat.S_ISDIR(info.st_mode):
                                pending.append((entry.path, info.st_mode))
                            yield info
            except OSError as error:  # most often it has just been removed
                if error.errno == errno.EMFILE:
                    raise _TooDeep from None
    finally:
        for item in reversed(pending):
            if isinstance(item, contextlib.ExitStack):
                with contextlib.suppress(OSError):
                    item.close()


def _lock_again(path: str, mode: int) -> None:
    if os.lstat(path).st_mode == mode | _OPEN_TO_OWNER:  # else a cell has changed it meanwhile
        os.chmod(path, mode)


def _deleted(root: str) -> Iterator[tuple[int, int]]:
    """The inode and size of each file that has no name, and that a process maps or holds open."""
    pids = [pid for pid in os.listdir("/proc") if pid.isdigit()]
    inside = os.fsencode(f" {root}/")
    for pid in pids:
        with contextlib.suppress(OSError), open(f"/proc/{pid}/maps", "rb") as maps:
            for line in maps:
                if line.endswith(b" (deleted)\n") and inside in line:
                    span, _, offset, _, inode = line.split()[:5]
                    start, end = (int(address, 16) for address in span.split(b"-"))
                    yield int(inode), int(offset, 16) + end - start
    for pid in pids:
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    target = os.readlink(link := f"/proc/{pid}/fd/{fd}")
                    if target.startswith(f"{root}/") and target.endswith(" (deleted)"):
                        info = os.stat(link)
                        yield info.st_ino, info.st_blocks * 512
