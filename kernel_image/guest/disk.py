"""The supervisor's part in a workspace on disk: taking one over, and keeping it within its cap."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import shutil
import stat
import struct
from collections.abc import Callable
from typing import Any

from . import spill
from .disk_usage import Usage, mounts_under
from .disk_watch import DiskWatch
from .reactor import Reactor
from .system import libc
from .workspace import unlock_folder

# The folder's name says how far the move has come, so that a sandbox can go on from a dead one's.
_FILLING, _ASIDE, _EMPTYING = (f".kernelpool-aside-{step}" for step in range(3))

_CALLS = {"x86_64": (285, 16), "aarch64": (47, 29)}  # fallocate and ioctl
_RESERVING_IOCTLS = (0x40305828, 0x4030582A, 0x40305839)  # RESVSP, RESVSP64 and ZERO_RANGE
_PUNCH_HOLE = 2
_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2
_LOAD, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x50000


def _refuse_preallocation() -> None:
    """One such call could take all of the host's disk between two checks.

    It fails as on a file system that lacks it, and posix_fallocate() then writes the blocks.
    """
    if not (calls := _CALLS.get(os.uname().machine)):
        return
    program = [
        (_LOAD, 0, 0, 0),  # the call's number
        (_IF_EQUAL, 0, 2, calls[0]),
        (_LOAD, 0, 0, 24),  # its second argument
        (_IF_SET, 5, 6, _PUNCH_HOLE),
        (_IF_EQUAL, 0, 4, calls[1]),
        (_LOAD, 0, 0, 24),
        *((_IF_EQUAL, 3 - at, 0, request) for at, request in enumerate(_RESERVING_IOCTLS)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _ERRNO | errno.EOPNOTSUPP),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    # It fails only where Linux has no seccomp, which the pool has had to waive.
    libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), header, 0, 0)


class Disk:
    """It is made before the kernel is forked. The host calls the methods that return a dict."""

    def __init__(self, root: str, reactor: Reactor, kill: Callable[[], None]) -> None:
        self._root, self._reactor, self._kill = root, reactor, kill
        self._watch: DiskWatch | None = None
        self.mounts = mounts_under(root)
        unlock_folder(root, os.R_OK | os.W_OK | os.X_OK)  # an earlier sandbox may have shut it
        _refuse_preallocation()

    def set_aside(self) -> dict[str, Any]:
        """Empty the workspace for `setup`, which may overwrite files or refuse to find them."""
        self.put_back()
        try:
            os.mkdir(self._path(_FILLING))
            self._move(self._listing(""), "", _FILLING)
            os.rename(self._path(_FILLING), self._path(_ASIDE))
        except OSError:  # the disk is full, so `setup` could write nothing here anyway
            self.put_back()
            os.chmod(self._root, 0)
        return {}

    def put_back(self) -> dict[str, Any]:
        """What `setup` has written goes: the session has had it once, and may have changed it."""
        unlock_folder(self._root)
        if os.path.isdir(self._path(_ASIDE)):
            for name in self._listing(""):
                if stat.S_ISDIR(os.lstat(path := self._path(name)).st_mode):
                    shutil.rmtree(path)
                else:
                    os.unlink(path)
            os.rename(self._path(_ASIDE), self._path(_EMPTYING))
        for folder in (_FILLING, _EMPTYING):
            if os.path.isdir(self._path(folder)):
                self._move(self._listing(folder), folder, "")
                os.rmdir(self._path(folder))
        return {}

    def watch(self, size: int, files: int, floor: int) -> dict[str, Any]:
        self._watch = DiskWatch(self._root, Usage(size, files), floor, self._reactor, self._kill)
        return {}

    def report(self) -> dict[str, Any]:
        return self._watch.report() if self._watch else {}

    def admit(self, size: int) -> None:
        """Before each chunk of an upload. Raises OSError if it would pass the cap."""
        if self._watch:
            self._watch.admit(size)

    def refresh(self) -> None:
        """After the host has removed files, so that the next cell can write at once."""
        if self._watch:
            self._watch.refresh()

    def _path(self, *parts: str) -> str:
        return os.path.join(self._root, *parts)

    def _listing(self, folder: str) -> list[str]:
        """Without the pool's own folders, and those that lead to its `mounts`."""
        fixed = {os.path.relpath(at, self._root).split("/")[0] for at in self.mounts}
        fixed |= {_FILLING, _ASIDE, _EMPTYING, spill.FOLDER}
        return [name for name in os.listdir(self._path(folder)) if name not in fixed]

    def _move(self, names: list[str], source: str, target: str) -> None:
        for name in names:
            old, new = self._path(source, name), self._path(target, name)
            try:
                os.rename(old, new)
            except PermissionError:  # a folder's own entry for its parent changes too
                mode = os.lstat(old).st_mode
                os.chmod(old, mode | stat.S_IWUSR)
                os.rename(old, new)
                with contextlib.suppress(OSError):
                    os.chmod(new, mode)
