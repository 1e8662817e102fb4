"""The CPU time and the memory that the sandbox uses during each cell or command."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass

from .memory import Memory

# A request that took less CPU time than this cannot have used and freed much memory.
LEAST_SPIKE_SECONDS = 0.002
# With no cgroup the processes are read one by one, which would double a small cell's time.
LEAST_SCAN_SECONDS = 0.05


@dataclass
class _Tally:
    began: float
    cpu: float = 0.0
    peak: int = 0


def _open(path: str) -> int | None:
    try:
        return os.open(path, os.O_RDONLY)
    except OSError:
        return None


def _process_seconds() -> float:
    """Of every process, and of the children that they have waited for."""
    ticks = 0
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as stat:
            ticks += sum(map(int, stat.read().rpartition(b")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


class Meter:
    """Where requests overlap, the CPU time goes to the latest, so that none counts twice."""

    def __init__(self, memory: Memory, kernel: int) -> None:
        self._memory = memory
        self._tallies: dict[object, _Tally] = {}
        counter = "cpu.stat" if memory.v2 else "../cpuacct/cpuacct.usage"
        self._cpu = _open(f"{memory.folder}/{counter}") if memory.folder else None
        self._status = _open(f"/proc/{kernel}/status")
        self._kernel, self._clear_refs = kernel, -1
        self._seconds = 0.0

    def begin(self, request: object) -> None:
        if self._cpu is not None:
            self._count_cpu()
        self._tallies[request] = _Tally(time.monotonic())
        if not self._memory.folder:
            return
        with contextlib.suppress(OSError):
            if self._clear_refs < 0:  # the kernel's files are root's until it has become dumpable
                self._clear_refs = os.open(f"/proc/{self._kernel}/clear_refs", os.O_WRONLY)
            os.write(self._clear_refs, b"5")  # resets its high-water mark

    def sample(self, held: int) -> None:
        for tally in self._tallies.values():
            tally.peak = max(tally.peak, held or self._resident()[0])

    def end(self, request: object) -> dict[str, int]:
        if not (tally := self._tallies.get(request)):
            return {}
        if self._cpu is not None or time.monotonic() - tally.began >= LEAST_SCAN_SECONDS:
            self._count_cpu()
        del self._tallies[request]
        held = self._memory.held()
        if not held or tally.cpu >= LEAST_SPIKE_SECONDS:
            # The samples miss a short spike, which the kernel's high-water mark has.
            now, highest = self._resident()
            held = (held or now) + (highest - now) * (self._clear_refs >= 0)
        return {"cpu_us": round(tally.cpu * 1e6), "peak": max(tally.peak, held)}

    def _count_cpu(self) -> None:
        if self._cpu is None:
            seconds = _process_seconds()
        else:
            words = os.pread(self._cpu, 64, 0).split()  # v2 begins with usage_usec
            seconds = int(words[1]) / 1e6 if self._memory.v2 else int(words[0]) / 1e9
        if self._tallies:
            next(reversed(self._tallies.values())).cpu += max(seconds - self._seconds, 0)
        self._seconds = seconds

    def _resident(self) -> tuple[int, int]:
        """The kernel's resident bytes, and their high-water mark. Zeros once it has ended."""
        try:
            status = b"" if self._status is None else os.pread(self._status, 4096, 0)
        except OSError:
            status = b""
        now, highest = (
            1024 * int((status.partition(name)[2].split() or [b"0"])[0])
            for name in (b"\nVmRSS:", b"\nVmHWM:")
        )
        return now, max(now, highest)
