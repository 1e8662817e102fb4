"""A workspace's files, held on the host between two sandboxes."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate

from ..kernel.transfer import Entry, Transfer
from ..kernel_image.guest.frames import CHUNK

_PAGE = 4096


@dataclass
class Haul:
    """What a sandbox held, and what of it could be taken."""

    files: int = 0
    missed: list[str] = field(default_factory=list)
    unlisted: int = 0  # too many, or too deep, even to be named
    special: list[str] = field(default_factory=list)  # links, pipes and sockets

    @property
    def whole(self) -> bool:
        return not (self.missed or self.unlisted)


class Spool:
    """One nameless temporary file, so no path from a sandbox is ever a path on the host, and
    nothing is left when the owner is killed."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._end = 0
        self.entries: dict[str, tuple[Entry, int]] = {}  # with the offset of the file's bytes

    def close(self) -> None:
        self._file.close()

    def add(self, entry: Entry, offset: int = 0, data: bytes = b"") -> None:
        """Append a chunk of a file. It counts as held once its last chunk is in."""
        view = memoryview(data)
        while view:
            written = os.pwrite(self._file.fileno(), view, self._end)
            self._end, view = self._end + written, view[written:]
        if entry.is_dir or offset + len(data) == entry.size:
            self.entries[entry.path] = (entry, self._end - entry.size)

    def chunks(self, entry: Entry, start: int) -> Iterator[bytes]:
        for offset in range(0, 0 if entry.is_dir else entry.size, CHUNK):
            yield os.pread(self._file.fileno(), min(CHUNK, entry.size - offset), start + offset)

    async def fill(self, transfer: Transfer, room: int, unlock: bool = False) -> Haul:
        """Take the folders and regular files. Raises OSError only if they cannot be listed."""
        entries, unlisted = await transfer.list("", deep=True, unlock=unlock)
        entries = [entry for entry in entries if entry.path]
        files = sorted((entry for entry in entries if entry.is_file), key=lambda e: e.size)
        for entry in entries:
            if entry.is_dir:
                self.add(entry)
        # Sparse files and hard links can add up to more than a workspace holds.
        pages = accumulate(math.ceil(file.size / _PAGE) for file in files)
        fitting = [f for f, n in zip(files, pages, strict=True) if n <= math.ceil(room / _PAGE)]
        with contextlib.suppress(OSError):  # the smallest come first; the rest are named as missed
            await transfer.fetch(fitting, self.add)
        missed = [file.path for file in files if file.path not in self.entries]
        special = [entry.path for entry in entries if not (entry.is_file or entry.is_dir)]
        return Haul(len(files) - len(missed), missed, unlisted, special)

    async def pour(self, transfer: Transfer) -> None:
        held = self.entries.values()
        await transfer.store((entry, self.chunks(entry, start)) for entry, start in held)
