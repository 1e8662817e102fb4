"""Which files in the workspace a cell created or changed."""

from __future__ import annotations

import contextlib
import os
import stat
from itertools import islice

from .system import libc, read_available
from .workspace import walk

# IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_DELETE
_EVENTS = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200


class Changes:
    """Compares scans, and lets inotify say when none is needed.

    Linux counts inotify instances and watches by uid, across sandboxes. Without one, each cell
    pays for a scan and the answer is the same.
    """

    def __init__(self, root: str, max_files: int, max_path: int) -> None:
        self._root = root
        self._max_files = max_files
        self._max_path = max_path
        self._inotify = -1
        self._watching = False
        self._known: dict[str, tuple[int, int, int]] = {}

    def _watch(self, folder: str) -> None:
        if libc.inotify_add_watch(self._inotify, os.fsencode(folder), _EVENTS) < 0:
            self._watching = False

    def _quiet(self) -> bool:
        quiet = self._watching
        while self._inotify >= 0 and (events := read_available(self._inotify)):
            quiet = False
            if len(events) < 60_000:  # do not chase a process that is still writing
                break
        return quiet

    def take(self) -> list[tuple[str, int]]:
        """The path and size of each file that is new or different since the last call."""
        if self._quiet():
            return []
        # A scan of a few files is cheaper than one of the uid's 128 instances.
        if self._inotify < 0 and len(self._known) > 4:
            self._inotify = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watching = self._inotify >= 0
        found = walk(self._root, self._max_path, self._watch if self._watching else None)
        before, self._known = self._known, {}
        changed = []
        for path, info in islice(found, self._max_files):
            self._known[path] = state = (info.st_ino, info.st_size, info.st_mtime_ns)
            if before.get(path) != state and stat.S_ISREG(info.st_mode):
                changed.append((path, info.st_size))
        return sorted(c for c in changed if len(os.fsencode(c[0])) <= self._max_path)

    def forget(self, path: str) -> None:
        """The host wrote this file, so it is no cell's doing."""
        with contextlib.suppress(OSError):  # a running cell may have removed it already
            info = os.stat(f"{self._root}/{path}")
            self._known[path] = (info.st_ino, info.st_size, info.st_mtime_ns)
