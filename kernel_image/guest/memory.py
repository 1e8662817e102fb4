"""The sandbox's memory, as its cgroup reports it."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Literal

# Near the limit, Linux evicts and rereads library pages for minutes before it kills anything.
# So memory counts as exhausted when what cannot be evicted passes FULL, or when it has passed
# TIGHT and the rereading has gone on for THRASH_SECONDS. Reading a memory-mapped file of data
# faults just as often, and that is the cell's work. So is reading or writing a large file, whose
# pages push the libraries' out.
FULL = 0.95
TIGHT = 0.75
THRASH_SECONDS = 2.0
THRASH_FAULTS_PER_SECOND = 200
LEAST_STREAMED_PER_SECOND = 4 * 2**20
LEAST_MAPPED_DATA = 16 * 2**20
_NOT_DATA = (b"/dev/", b"/tmp/", b"/usr/lib/locale/")
_FILE_FOLDERS = ("/tmp", "/dev/shm", "/packages")


def _field(text: bytes, name: bytes) -> int:
    _, found, rest = (b"\n" + text).partition(b"\n" + name + b" ")
    return int(rest.partition(b"\n")[0]) if found else 0


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read().strip()
    except OSError:
        return b""


def _find(limit: int) -> tuple[str, bool] | None:
    """Our cgroup's folder, and whether it is v2. Ours is the one that has our limit."""
    own = _read("/proc/self/cgroup").decode().rpartition("0::")[2].strip()
    root = "/sys/fs/cgroup"
    for folder, v2 in ((root, True), (f"{root}/memory", False), (root + own, True)):
        found = _read(f"{folder}/memory.max" if v2 else f"{folder}/memory.limit_in_bytes")
        if found.isdigit() and abs(int(found) - limit) <= 65536:  # it is rounded to pages
            return folder, v2
    return None


def mapped_files(prefix: bytes) -> Iterator[list[tuple[bytes, bytes, bytes]]]:
    """For each process that maps files under the prefix: the access, addresses and path of each."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        if prefix in (maps := _read(f"/proc/{pid}/maps")):
            lines = (line.split(None, 5) for line in maps.splitlines() if prefix in line)
            yield [(r[1], r[0], r[5]) for r in lines if len(r) == 6 and r[5].startswith(prefix)]


def _maps_data() -> bool:
    """Whether a process has mapped a large file that is neither a library nor shared memory."""
    for rows in mapped_files(b"/"):
        libraries = {path for access, _, path in rows if b"x" in access}
        size = 0
        for access, span, path in rows:
            if (b"s" in access or path not in libraries) and not path.startswith(_NOT_DATA):
                start, end = span.split(b"-")
                size += int(end, 16) - int(start, 16)
        if size >= LEAST_MAPPED_DATA:
            return True
    return False


def _streamed() -> int:
    """The bytes that the processes have read and written by system calls."""
    counts = (_read(f"/proc/{pid}/io") for pid in os.listdir("/proc") if pid.isdigit())
    return sum(_field(text, b"rchar:") + _field(text, b"wchar:") for text in counts)


def _process_bytes(pid: int, file: str, name: bytes) -> int:
    return 1024 * int((_read(f"/proc/{pid}/{file}").partition(name)[2].split() or [b"0"])[0])


def heap_of(pids: list[int]) -> int:
    return sum(_process_bytes(pid, "status", b"RssAnon:") for pid in pids)


class Memory:
    """Where the cgroup cannot be read (gVisor), every count is 0 and only the engine can tell."""

    def __init__(self, limit: int, on_disk: bool) -> None:
        self.limit = limit
        self._file_folders = _FILE_FOLDERS if on_disk else ("/workspace", *_FILE_FOLDERS)
        self.folder, self.v2 = _find(limit) or ("", False)
        # Opened now: under memory pressure even an open can fail.
        self._stat = self._open("memory.stat")
        self._events = self._open("memory.events" if self.v2 else "memory.oom_control")
        self._sample = (time.monotonic(), 0)
        self._calm_at = time.monotonic()
        self._streamed = 0

    def _open(self, name: str) -> int | None:
        try:
            return os.open(f"{self.folder}/{name}", os.O_RDONLY) if self.folder else None
        except OSError:
            return None

    @staticmethod
    def _text(fd: int | None) -> bytes:
        return b"" if fd is None else os.pread(fd, 8192, 0)

    def oom_kills(self) -> int:
        return _field(self._text(self._events), b"oom_kill")

    def limit_was_reached(self) -> bool:
        """False after a kill means that the host, not this sandbox, ran out."""
        if self.v2 and _field(self._text(self._events), b"oom"):
            return True
        # crun gives the limit to our cgroup's parent too, which may be the one that counts the OOM.
        peak = _read(f"{self.folder}/memory.{'peak' if self.v2 else 'max_usage_in_bytes'}")
        return int(peak) >= FULL * self.limit if peak.isdigit() else not self.v2

    def held(self) -> int:
        """The bytes that cannot be evicted: the heap, and the files in tmpfs."""
        return self._held(self._text(self._stat))

    def held_by_forks(self, kernel: int, group: int) -> int:
        """What ending this process group of the kernel's forks would free, at most.

        That is all heap that no other process has, such as what the kernel has since changed.
        """
        others = heap_of([kernel])
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            with contextlib.suppress(OSError):
                if pid != kernel and os.getpgid(pid) != group:
                    others += _process_bytes(pid, "smaps_rollup", b"Private_Dirty:")
        return _field(self._text(self._stat), b"anon" if self.v2 else b"rss") - others

    def _held(self, stat: bytes) -> int:
        return _field(stat, b"anon" if self.v2 else b"rss") + _field(stat, b"shmem")

    def in_files(self) -> int:
        """The bytes held that are files. The cgroup's count has other shared memory in it too."""
        used = 0
        for folder in self._file_folders:
            with contextlib.suppress(OSError):
                space = os.statvfs(folder)
                used += (space.f_blocks - space.f_bfree) * space.f_frsize
        return min(used, _field(self._text(self._stat), b"shmem"))

    def check(self) -> tuple[int, Literal["full", "thrashing"] | None]:
        """The bytes held, and how memory is exhausted, if it is. Call it often."""
        stat, now = self._text(self._stat), time.monotonic()
        held, faults = self._held(stat), _field(stat, b"pgmajfault")
        then, faults_then = self._sample
        if now - then >= 0.5:
            self._sample = (now, faults)
            rate = (faults - faults_then) / (now - then)
            if held < TIGHT * self.limit or rate < THRASH_FAULTS_PER_SECOND:
                self._calm_at = now
            else:
                before, self._streamed = self._streamed, _streamed()
                if self._streamed - before >= LEAST_STREAMED_PER_SECOND * (now - then):
                    self._calm_at = now
        if held >= FULL * self.limit:
            return held, "full"
        if self._sample[0] - self._calm_at >= THRASH_SECONDS:
            if not _maps_data():
                return held, "thrashing"
            self._calm_at = now
        return held, None
