"""What a process has outside its memory: descriptors, files in its tmpfs, and libraries."""

from __future__ import annotations

import ctypes
import fcntl
import os
import stat
import struct
from collections.abc import Iterable

from ..scratch import HOME
from ..system import libc
from . import Unsuitable

_FILE_ID = struct.Struct("QQ")
_LINK_MAP_SIZE = 1100  # enough to hold l_file_id, and less than the whole structure


class Descriptors:
    """The open descriptors. A copy has each again under its number, which objects remember.

    Those that lead to the supervisor are `placeholders` in the template, or duplicates of them.
    """

    def __init__(self, placeholders: list[int], ignored: Iterable[int]) -> None:
        roles = {os.fstat(fd)[1:3]: role for role, fd in enumerate(placeholders)}
        self._roles: dict[int, int] = {}
        self._files: dict[int, tuple[str, int]] = {}
        for fd in {*map(int, os.listdir("/proc/self/fd"))} - {*ignored}:
            if not os.path.lexists(link := f"/proc/self/fd/{fd}"):
                continue  # the listing's own
            path = os.readlink(link)
            if (role := roles.get(os.fstat(fd)[1:3])) is not None:
                self._roles[fd] = role
            elif os.path.isfile(path) and not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE:
                self._files[fd] = path, os.lseek(fd, 0, os.SEEK_CUR)  # such as matplotlib's fonts
            else:
                raise Unsuitable(f"the kernel has {path} open")
        self._numbers = [fd for fd in (*self._roles, *self._files) if fd > 2]

    def restore(self, link: int, acks: int, control: int) -> None:
        """These and 1 and 2 are what the placeholders stood for. Nothing else may be open."""
        real = []
        for fd in (link, acks, control):
            real.append(fcntl.fcntl(fd, fcntl.F_DUPFD, max(self._numbers) + 1))
            os.close(fd)
        real += (1, 2)
        for fd in self._numbers:  # so that no file is opened under one of them
            os.dup2(0, fd)
        for fd, role in self._roles.items():
            if fd > 2:
                os.dup2(real[role], fd, inheritable=False)
        for fd, (path, position) in self._files.items():
            with open(path, "rb", buffering=0) as file:
                file.seek(position)
                os.dup2(file.fileno(), fd, inheritable=False)
        for fd in real[:3]:
            os.close(fd)


class Files:
    """What the kernel's start wrote, such as IPython's profile and matplotlib's font cache."""

    def __init__(self, folders: list[str]) -> None:
        self._entries: list[tuple[str, int, bytes]] = []
        for folder in folders:
            self._add(folder)

    @property
    def paths(self) -> list[str]:
        return [path for path, _, _ in self._entries]

    def _add(self, folder: str) -> None:
        for entry in list(os.scandir(folder)):
            mode = entry.stat(follow_symlinks=False).st_mode
            if stat.S_ISDIR(mode):
                self._entries.append((entry.path, mode, b""))
                self._add(entry.path)
            elif stat.S_ISREG(mode):
                with open(entry, "rb") as file:
                    self._entries.append((entry.path, mode, file.read()))
            elif not (stat.S_ISLNK(mode) and folder == HOME):  # each supervisor makes those
                raise Unsuitable(f"the kernel made {entry.path}, which is not a plain file")

    def restore(self) -> None:
        for path, mode, content in self._entries:
            if stat.S_ISDIR(mode):
                os.makedirs(path, exist_ok=True)
            else:
                with open(path, "wb") as file:
                    file.write(content)
            os.chmod(path, stat.S_IMODE(mode))


class Libraries:
    """glibc knows a loaded library by its device and inode, and each container has its own device.

    Left as they were, dlopen would load a library twice, or take a new one for one that it has.
    """

    def __init__(self) -> None:
        self._by_device: dict[int, list[tuple[bytes, int, int]]] = {}
        debug = ctypes.addressof(ctypes.c_int.in_dll(libc, "_r_debug"))
        link_map = ctypes.c_size_t.from_address(debug + 8).value
        while link_map:
            name, _, following = (ctypes.c_size_t * 3).from_address(link_map + 8)
            if (path := ctypes.string_at(name)).startswith(b"/"):
                status = os.stat(path)
                # The field is private, so it is found by its value. The dynamic linker has none.
                at = ctypes.string_at(link_map, _LINK_MAP_SIZE).find(
                    _FILE_ID.pack(status.st_dev, status.st_ino)
                )
                if at >= 0:
                    entry = (path, status.st_ino, link_map + at)
                    self._by_device.setdefault(status.st_dev, []).append(entry)
            link_map = following
        if not self._by_device:
            raise Unsuitable("this glibc keeps its list of libraries in an unknown way")

    def restore(self) -> None:
        for device, libraries in self._by_device.items():
            # Inodes seldom change, and looking up hundreds of paths is slow on some file systems.
            first = os.stat(libraries[0][0])
            same_inodes = first.st_ino == libraries[0][1]
            if same_inodes and first.st_dev == device:
                continue
            for path, inode, address in libraries:
                status = first if same_inodes else os.stat(path)
                file_id = _FILE_ID.pack(status.st_dev, inode if same_inodes else status.st_ino)
                ctypes.memmove(address, file_id, len(file_id))
