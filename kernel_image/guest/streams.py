"""sys.stdout and sys.stderr, written straight into the supervisor's pipes.

Nothing waits in a buffer, so what was printed survives a crash, a timeout and a held GIL.
"""

from __future__ import annotations

import io
import os
import sys
from typing import Any

from .link import Link
from .system import write_all


class _Pipe(io.RawIOBase):
    def __init__(self, link: Link, number: int) -> None:
        self._link = link
        self._number = number
        self._fd = os.dup(number)  # a cell that redirects 1 to hush a C library can still print
        self.name = "<stdout>" if number == 1 else "<stderr>"

    def write(self, data: Any) -> int:
        if self._link.last_used != self._fd:
            self._link.switch_to(self._fd)
        if type(data) is not bytes:
            data = bytes(memoryview(data))
        write_all(self._fd, data)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._number

    def close(self) -> None:
        """A cell that closes or rewraps stdout must not silence the cells after it."""


def install(link: Link) -> None:
    streams = [
        io.TextIOWrapper(_Pipe(link, number), "utf-8", "backslashreplace", write_through=True)
        for number in (1, 2)
    ]

    def write_whole_lines() -> None:
        # Forked workers print side by side, and print() writes its newline separately.
        for stream in streams:
            stream.reconfigure(write_through=False, line_buffering=True)

    os.register_at_fork(after_in_child=write_whole_lines)
    sys.stdout, sys.stderr = streams
    sys.__stdout__, sys.__stderr__ = streams  # type: ignore[misc]
