"""Bytes from a sandbox, held on the host in a file that has no name.

So no path from a sandbox is ever a path on the host, and nothing is left when the owner is killed.
"""

from __future__ import annotations

import os
import sys
import tempfile
import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from typing import NamedTuple

from ..kernel_image.guest.frames import CHUNK
from ..limits import KIB
from ..tasks import in_thread, read_in_thread

_SMALL = 64 * KIB  # to move less through the page cache costs less than the switch to a thread

if sys.platform == "win32":  # which has neither call
    _position = threading.Lock()

    def _pread(fd: int, size: int, offset: int) -> bytes:
        with _position:
            os.lseek(fd, offset, os.SEEK_SET)
            return os.read(fd, size)

    def _pwrite(fd: int, data: memoryview, offset: int) -> int:
        with _position:
            os.lseek(fd, offset, os.SEEK_SET)
            return os.write(fd, data)
else:

    def _pread(fd: int, size: int, offset: int) -> bytes:
        return os.pread(fd, size, offset)

    def _pwrite(fd: int, data: memoryview, offset: int) -> int:
        return os.pwrite(fd, data, offset)


class HostError(OSError):
    """The host could not hold what a sandbox sent."""


class Blob:
    """It only grows, so a Span of it never changes. It goes with its last Span."""

    def __init__(self) -> None:
        self.size = 0
        self.fd = -1  # until it holds something

    def append(self, data: bytes) -> None:
        view = memoryview(data)
        try:
            if view and self.fd < 0:
                with tempfile.TemporaryFile() as file:
                    self.fd = os.dup(file.fileno())
                weakref.finalize(self, os.close, self.fd).atexit = False
            while view:
                written = _pwrite(self.fd, view, self.size)
                self.size, view = self.size + written, view[written:]
        except OSError as error:
            message = f"{error.strerror} in the host's temporary folder. Make room, or set TMPDIR"
            raise HostError(error.errno, message) from error

    def truncate(self, size: int) -> None:
        """Give back the room of an unfinished write, to which no Span refers."""
        if size < self.size:
            os.ftruncate(self.fd, size)
            self.size = size

    async def write(self, data: bytes) -> None:
        """`append`, for the event loop."""
        if len(data) < _SMALL:
            self.append(data)
        else:
            await in_thread(lambda: self.append(data))

    def last(self, size: int) -> Span:
        return Span(self, self.size - size, size)


class Span(NamedTuple):
    blob: Blob
    start: int
    size: int

    def read(self, offset: int, size: int) -> bytes:
        return _pread(self.blob.fd, size, self.start + offset)

    def chunks(self) -> Iterator[bytes]:
        for offset in range(0, self.size, CHUNK):
            yield self.read(offset, min(CHUNK, self.size - offset))

    async def stream(self) -> AsyncIterator[bytes]:
        """`chunks`, for the event loop."""
        if self.size < _SMALL:
            yield b"".join(self.chunks())
        else:
            async for chunk in read_in_thread(self.chunks()):
                yield chunk
