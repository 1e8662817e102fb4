"""Asks Linux which names in a set of folders have been touched."""

from __future__ import annotations

import os
import struct

from .system import libc, read_available

# IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, IN_MOVED_FROM, IN_MOVED_TO, IN_CREATE, IN_DELETE
_EVENTS = 0x2 | 0x4 | 0x8 | 0x40 | 0x80 | 0x100 | 0x200
_OVERFLOW, _WATCH_REMOVED = 0x4000, 0x8000
_EVENT = struct.Struct("iIII")
_MAX_READS = 64  # do not chase a process that is still writing


class Inotify:
    """A folder is named by its prefix: "" for the root, or such as "a/b/".

    Linux counts instances and watches by uid, across sandboxes, so either may be refused.
    """

    def __init__(self, root: str) -> None:
        self._root = root
        self._fd = -1
        self._folders: dict[int, str] = {}

    def start(self) -> bool:
        """Whether this call has started it."""
        if self._fd >= 0:
            return False
        self._fd = int(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        return self._fd >= 0

    def watch(self, folder: str) -> bool:
        if self._fd < 0:
            return False
        watch: int = libc.inotify_add_watch(
            self._fd, os.fsencode(f"{self._root}/{folder}"), _EVENTS
        )
        if watch >= 0:
            self._folders[watch] = folder  # a folder that was renamed keeps its number
        return watch >= 0

    def touched(self) -> set[tuple[str, str]] | None:
        """Each folder and name since the last call. None means that it could be any."""
        names: set[tuple[str, str]] = set()
        is_known = True
        for _ in range(_MAX_READS):
            if self._fd < 0 or not (events := read_available(self._fd)):
                return names if is_known else None
            end = 0
            while end < len(events):
                watch, mask, _cookie, size = _EVENT.unpack_from(events, end)
                end += _EVENT.size + size
                folder = self._folders.get(watch)
                if mask & _WATCH_REMOVED:
                    self._folders.pop(watch, None)
                elif size and folder is not None:
                    names.add((folder, os.fsdecode(events[end - size : end].rstrip(b"\0"))))
                elif mask & _OVERFLOW or folder == "":
                    is_known = False
        return None
