"""What the workspace holds, kept up to date at a cost that follows the changes, not the files."""

from __future__ import annotations

import math
import os
import stat
import time
from collections.abc import Callable, Collection

from . import spill
from .inotify import Inotify
from .workspace import names_in

_FEW = 4  # a scan of so few files is cheaper than one of the uid's 128 inotify instances
_QUICK_SCAN = 10_000  # files; as many as a workspace in memory holds
_MASK = 2**64 - 1

#: Called with a path, what is there now, and whether it has other content than it had.
OnChange = Callable[[str, "os.stat_result | None", bool], None]


def content_of(info: os.stat_result) -> int:
    if stat.S_ISDIR(info.st_mode):
        return 0
    return hash((info.st_ino, info.st_size, info.st_mtime_ns)) & _MASK


class Index:
    """A folder that inotify does not watch is scanned each time, and the answer is the same."""

    def __init__(
        self, root: str, max_files: int, max_path: int, mounts: Collection[str], on_change: OnChange
    ) -> None:
        self.is_full = False  # some files are not in it
        self._root = root
        self._device = os.stat(root).st_dev
        self._mounts = {mount.removeprefix(f"{root}/") for mount in mounts}
        self._max_files = max_files
        self._max_path = max_path
        self._on_change = on_change
        self._inotify = Inotify(root)
        # By prefix and name, one number for each: the supervisor's memory is the sandbox's.
        self._folders: dict[str, dict[str, int]] = {"": {}}
        self._count = 0
        self._unwatched = {""}
        self._is_first = True
        self._deadline = math.inf

    @property
    def has_events(self) -> bool:
        return "" not in self._unwatched

    def refresh(self, seconds: float = math.inf) -> None:
        """After a TimeoutError, the next call scans everything."""
        self._deadline = time.monotonic() + seconds
        touched = self._inotify.touched()
        scanned: set[str] = set()
        try:
            if touched is None or (touched and self.is_full) or not self.has_events:
                return self._scan("", scanned)
            has_other_names = False  # a write gives no event for a file's other hard links
            for folder, name in sorted(touched):
                if folder in self._folders and folder not in scanned:
                    info = self._check(folder, name, touched=True)
                    if info and stat.S_ISDIR(info.st_mode):
                        self._scan(f"{folder}{name}/", scanned)
                    elif info:
                        has_other_names |= info.st_nlink > 1
                    elif not spill.is_temporary(name):  # it is gone, so its links cannot be counted
                        has_other_names |= self._count <= _QUICK_SCAN
            for folder in [""] if has_other_names else sorted(self._unwatched):
                self._scan(folder, scanned)
        except TimeoutError:
            self._unwatched.add("")
            raise
        finally:
            self._is_first = False

    def stat(self, path: str) -> os.stat_result | None:
        """None for what it does not hold, such as a path that leads through a link."""
        folder, slash, name = path.rpartition("/")
        try:
            known = name in self._folders.get(folder + slash, ())
            return os.lstat(f"{self._root}/{path}") if known else None
        except OSError:
            return None

    def _scan(self, top: str, scanned: set[str]) -> None:
        pending, may_start = [top], True
        self.is_full &= bool(top)
        while pending:
            folder = pending.pop()
            if folder in scanned or folder not in self._folders:
                continue
            (self._unwatched.discard if self._inotify.watch(folder) else self._unwatched.add)(
                folder
            )
            names = names_in(f"{self._root}/{folder}", 2 * self._max_files)
            if may_start and max(self._count, len(names)) > _FEW:
                may_start = False
                if self._inotify.start():
                    scanned.clear()
                    pending = [""]
                    continue
            scanned.add(folder)
            for name in self._folders[folder].keys() - names:
                self._drop(folder, name)
            for name in names:
                if (info := self._check(folder, name)) and stat.S_ISDIR(info.st_mode):
                    pending.append(f"{folder}{name}/")

    def _check(self, folder: str, name: str, touched: bool = False) -> os.stat_result | None:
        path, known = folder + name, self._folders[folder]
        if time.monotonic() > self._deadline:
            raise TimeoutError
        if spill.is_temporary(name):
            if self._is_first and path != spill.FOLDER:
                spill.remove(f"{self._root}/{path}")
            return None
        try:
            info = os.lstat(f"{self._root}/{path}")
        except OSError:
            info = None
        is_folder = info is not None and stat.S_ISDIR(info.st_mode)
        if not info or (is_folder and info.st_dev != self._device) or path in self._mounts:
            self._drop(folder, name)
            if touched:  # it may have been listed in the moment that it was there
                self._on_change(path, None, True)
            return None
        if not is_folder and f"{path}/" in self._folders:
            self._drop(folder, name)
        content, before = content_of(info), known.get(name)
        state = content << 64 | hash((info.st_mode, 0 if is_folder else info.st_ctime_ns)) & _MASK
        if before is None and self._count >= self._max_files:
            self.is_full = True
            return None
        known[name], self._count = state, self._count + (before is None)
        if is_folder and len(path) < self._max_path:
            self._folders.setdefault(f"{path}/", {})
        if not self._is_first and (touched or before != state):
            self._on_change(path, info, before is None or before >> 64 != content)
        return info

    def _drop(self, folder: str, name: str) -> None:
        """It is gone, with all that it held."""
        pending = [] if self._folders[folder].pop(name, None) is None else [folder + name]
        while pending:
            path = pending.pop()
            self._count -= 1
            self._on_change(path, None, True)
            self._unwatched.discard(f"{path}/")
            pending += (f"{path}/{inner}" for inner in self._folders.pop(f"{path}/", ()))
