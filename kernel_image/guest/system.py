"""System calls that the standard library lacks, or leaves half done."""

from __future__ import annotations

import ctypes
import os

_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_IONBF = 2

libc = ctypes.CDLL(None, use_errno=True)


def set_dumpable(dumpable: bool) -> None:
    """A process that is not dumpable keeps its /proc/PID/fd and memory from its own user."""
    if libc.prctl(_PR_SET_DUMPABLE, int(dumpable), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_DUMPABLE) failed")


def adopt_orphans() -> bool:
    """Descendants whose parent ends become this process's children, and not those of PID 1."""
    return not libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def volunteer_for_oom(points: int) -> int:
    """Make the OOM killer choose this process, and its children, ahead of its parent.

    Returns the points that were added, which a negative number takes back.
    """
    try:
        with open("/proc/self/oom_score_adj") as file:
            score = int(file.read())
        with open("/proc/self/oom_score_adj", "w") as file:
            file.write(str(min(score + points, 1000)))
        return min(points, 1000 - score)
    except OSError:
        return 0  # gVisor, where an OOM ends the whole sandbox anyway


def unbuffer_c_stdout() -> None:
    """On a pipe, what C code prints would wait in libc's buffer, for a later cell or for ever."""
    libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _IONBF, 0)


def write_all(fd: int, data: bytes | memoryview) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


def read_available(fd: int, size: int = 65536) -> bytes | None:
    """What a non-blocking descriptor holds: None if nothing yet, b"" at its end."""
    try:
        return os.read(fd, size)
    except BlockingIOError:
        return None
    except ConnectionResetError:
        return b""
