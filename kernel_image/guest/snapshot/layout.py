"""Turns a process's memory into a program that becomes that process again.

A page that is mapped from the snapshot is shared by all copies until one writes to it. But after
MADV_DONTNEED it has its old bytes, where allocators such as jemalloc count on zeros. So only three
kinds of memory are mapped: libraries, glibc's main heap, and CPython's pools of small objects. All
else is read into anonymous memory.
"""

from __future__ import annotations

import itertools
import mmap
import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from . import Unsuitable, loader
from .loader import BASE, PAGE, Call

PROGRAM_SIZE = 2**21  # room for the table and its constants; the pages follow
_ENVIRONMENT_SIZE = 2**18
ENVIRONMENT = BASE + PROGRAM_SIZE - _ENVIRONMENT_SIZE  # where a copy finds its own, before zeros
_PARKING = BASE + PROGRAM_SIZE  # where the vDSO waits while all else is unmapped
_PARKING_SIZE = 2**20
_END_OF_MEMORY = 2**47 - PAGE
POOL = 16384
_ZEROS = bytes(PAGE)
_SNAPSHOT_FD, _LIBRARY_FD = 3, 4

_MAP_FIXED, _MAP_GROWSDOWN, _MAP_NORESERVE = 0x10, 0x100, 0x4000
_MREMAP_TO, _MADV_WIPEONFORK, _ARCH_SET_FS = 3, 18, 0x1002
_PR_SET_NAME, PR_SET_MM, _PR_SET_MM_MAP = 15, 35, 14


@dataclass
class Region:
    """One entry of /proc/PID/smaps."""

    start: int
    end: int
    permissions: str
    offset: int
    path: str
    written: bool = False
    flags: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def protection(self) -> int:
        return sum(1 << bit for bit in range(3) if self.permissions[bit] != "-")

    @property
    def is_file(self) -> bool:
        return self.path.startswith("/")

    @property
    def is_vdso(self) -> bool:
        return self.path.startswith(("[vdso", "[vvar"))

    @property
    def is_saved(self) -> bool:
        """Whether its bytes go into the snapshot."""
        if self.is_vdso or "wf" in self.flags:  # wiped at a fork, as it holds random state
            return False
        # Opening hundreds of extension modules would be most of a copy's start. Other libraries
        # keep their own files, by which threadpoolctl finds them.
        name = os.path.basename(self.path)
        return self.written or (".cpython-" in name and self.permissions[0] == "r")


def regions(pid: int) -> list[Region]:
    found: list[Region] = []
    with open(f"/proc/{pid}/smaps") as smaps:
        for line in smaps:
            name, *values = line.split()
            if name == "VmFlags:":
                found[-1].flags = values
            elif name in ("Anonymous:", "Swap:"):
                found[-1].written |= values[0] != "0"
            elif not name.endswith(":"):
                start, end = (int(address, 16) for address in name.split("-"))
                path = "".join(line.rstrip("\n").split(None, 5)[5:])
                found.append(Region(start, end, values[0], int(values[1], 16), path))
    for region in found:
        if region.path.endswith("(deleted)") or region.permissions[1::2] == "ws":
            raise Unsuitable(f"the kernel has shared memory open: {region.path}")
    return [region for region in found if region.start != BASE and region.start < _END_OF_MEMORY]


def _is_python_pool(data: memoryview, at: int) -> bool:
    """By the last fields of CPython's pool_header, which follow from the size of its blocks."""
    if not 0 <= at <= len(data) - POOL:
        return False
    size_class, next_offset, last_offset = struct.unpack_from("III", data, at + 36)
    block = 16 * (size_class + 1)
    return bool(
        size_class < 32 and last_offset == POOL - block and next_offset % block == 48 % block
    )


def _runs(region: Region, data: memoryview) -> Iterator[tuple[str, int, int]]:
    """An anonymous region in parts, each to "map", "read" or leave "zero", with its offsets."""

    def treatment(at: int) -> str:
        if region.path == "[heap]" or _is_python_pool(data, at - (region.start + at) % POOL):
            return "map"
        return "zero" if data[at : at + PAGE].tobytes() == _ZEROS else "read"

    for how, group in itertools.groupby(range(0, region.size, PAGE), treatment):
        pages = list(group)
        yield how, pages[0], pages[-1] + PAGE


class Program:
    """The snapshot's file, as it is put together. Each method adds the next calls to its table."""

    def __init__(self, own_path: str, vdso: list[Region]) -> None:
        """It starts by unmapping all that the new process has but its environment and vDSO."""
        self._calls: list[Call] = []
        self._constants = bytes(_ENVIRONMENT_SIZE)
        self._pages: list[memoryview] = []
        self._open_library = ""
        self.size = PROGRAM_SIZE
        self._open("/proc/self/environ", _SNAPSHOT_FD)
        self._call(loader.READ, _SNAPSHOT_FD, ENVIRONMENT, _ENVIRONMENT_SIZE - 2, result=loader.ANY)
        self._call(loader.CLOSE, _SNAPSHOT_FD)
        code = next(region.start for region in vdso if region.path == "[vdso]")
        parked = [(region, _PARKING + region.start - vdso[0].start) for region in vdso]
        for region, at in parked:
            self._move(region.start - code, region.size, at, from_vdso=True)
        above = _PARKING + _PARKING_SIZE
        self._call(loader.MUNMAP, above, _END_OF_MEMORY - above)
        for region, at in parked:  # libc remembers the addresses of its functions
            self._move(at, region.size, region.start)
        self._open(own_path, _SNAPSHOT_FD)

    def add(self, region: Region, data: memoryview | None) -> None:
        """`data` is the region's content, if it `is_saved`."""
        start, size, protection = region.start, region.size, region.protection
        if region.is_file and data:
            self._map(start, size, protection, _SNAPSHOT_FD, self._store(data))
        elif region.is_file and protection:
            if region.path != self._open_library:
                self._close_library()
                self._open(region.path, _LIBRARY_FD)
                self._open_library = region.path
            self._map(start, size, protection, _LIBRARY_FD, region.offset)
        else:
            self._add_anonymous(region, data)

    def _add_anonymous(self, region: Region, data: memoryview | None) -> None:
        protection = region.protection | (mmap.PROT_READ | mmap.PROT_WRITE if data else 0)
        flags = mmap.MAP_ANONYMOUS
        flags |= _MAP_GROWSDOWN * ("gd" in region.flags) | _MAP_NORESERVE * ("nr" in region.flags)
        self._map(region.start, region.size, protection, -1, 0, flags)
        for how, start, end in _runs(region, data) if data else ():
            assert data
            at, size = region.start + start, end - start
            if how == "map":
                self._map(at, size, protection, _SNAPSHOT_FD, self._store(data[start:end]))
            elif how == "read":
                offset = self._store(data[start:end])
                self._call(loader.PREAD, _SNAPSHOT_FD, at, size, offset, result=size)
        if protection != region.protection:
            self._call(loader.MPROTECT, region.start, region.size, region.protection)
        if "wf" in region.flags:
            self._call(loader.MADVISE, region.start, region.size, _MADV_WIPEONFORK)

    def finish(self, bounds: bytes, thread: int, function: int, argument: int) -> list[memoryview]:
        """The file, in pieces. `bounds` is a prctl_mm_map, and `thread` the thread pointer."""
        self._close_library()
        self._call(loader.CLOSE, _SNAPSHOT_FD)
        self._call(loader.PRCTL, PR_SET_MM, _PR_SET_MM_MAP, self._constant(bounds), len(bounds))
        self._call(loader.PRCTL, _PR_SET_NAME, self._constant(b"python\0"))
        self._call(loader.ARCH_PRCTL, _ARCH_SET_FS, thread)
        self._call(loader.JUMP, argument, function)
        head = loader.executable(self._calls, self._constants, PROGRAM_SIZE)
        return [memoryview(head), *self._pages]

    def _call(self, number: int, *arguments: int, result: int = 0) -> None:
        self._calls.append(Call(number, arguments, result))

    def _map(
        self, at: int, size: int, protection: int, fd: int, offset: int, flags: int = 0
    ) -> None:
        flags |= mmap.MAP_PRIVATE | _MAP_FIXED
        self._call(loader.MMAP, at, size, protection, flags, fd, offset, result=at)

    def _move(self, at: int, size: int, to: int, from_vdso: bool = False) -> None:
        self._calls.append(Call(loader.MREMAP, (at, size, size, _MREMAP_TO, to), to, from_vdso))

    def _open(self, path: str, fd: int) -> None:
        self._call(loader.OPEN, self._constant(os.fsencode(path) + b"\0"), os.O_RDONLY, result=fd)

    def _close_library(self) -> None:
        if self._open_library:
            self._call(loader.CLOSE, _LIBRARY_FD)

    def _constant(self, value: bytes) -> int:
        """Its address in the running program."""
        self._constants = value + self._constants
        return BASE + PROGRAM_SIZE - len(self._constants)

    def _store(self, pages: memoryview) -> int:
        """Their offset in the file."""
        self._pages.append(pages)
        self.size += len(pages)
        return self.size - len(pages)
