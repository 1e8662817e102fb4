"""Splits Docker's attach stream into stdout and stderr. No I/O."""

from __future__ import annotations

import struct

STDERR_TAIL = 8 * 1024

_HEADER = struct.Struct(">B3xI")  # which stream, and how many bytes of it follow
_STDOUT = 1


class Demultiplexer:
    """Passes stdout on as it comes, never waiting for a whole frame, and keeps stderr's tail."""

    def __init__(self) -> None:
        self.stderr = b""
        self._partial_header = b""
        self._stream = 0
        self._remaining = 0

    def feed(self, data: bytes) -> bytes:
        """The bytes of stdout in `data`."""
        view = memoryview(self._partial_header + data)
        self._partial_header = b""
        stdout = []
        at, end = 0, len(view)
        while at < end:
            if not self._remaining:
                if end - at < _HEADER.size:
                    self._partial_header = bytes(view[at:])
                    break
                self._stream, self._remaining = _HEADER.unpack_from(view, at)
                at += _HEADER.size
            piece = view[at : at + self._remaining]
            at += len(piece)
            self._remaining -= len(piece)
            if self._stream == _STDOUT:
                stdout.append(piece)
            else:
                self.stderr = (self.stderr + piece[-STDERR_TAIL:])[-STDERR_TAIL:]
        return b"".join(stdout)
