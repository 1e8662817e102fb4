"""Puts files into a key's blobs as they come from its sandbox, with no copy between."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from ..errors import StoreError
from ..kernel.transfer import Entry
from ..session.workspace.content import Content
from .content import Piece, StoredBlob, StoredContent
from .packer import LARGEST_BLOB, USUAL_DISK_GROUP, Grouping, ends_run


class StoreWriter:
    """A ContentWriter. It cuts blobs where the Packer does, which then has none to write again."""

    def __init__(
        self,
        put: Callable[[bytes], Awaitable[StoredBlob]],
        check_room: Callable[[int], Awaitable[None]],
        remove_unused: Callable[[], object],
    ) -> None:
        self.done: dict[str, tuple[Entry, Content]] = {}
        self._put, self._check_room, self._remove_unused = put, check_room, remove_unused
        self._grouping, self._ends_after = Grouping(), False
        self._buffer = bytearray()
        self._whole = 0  # how much of the buffer is whole slices of files
        self._slices: list[tuple[Entry, list[Piece], int, bool]] = []
        self._pieces: list[Piece] = []  # of the file that is coming

    def holds(self, content: Content) -> bool:
        return isinstance(content, StoredContent)

    async def plan(self, files: list[Entry], total: int) -> list[Entry]:
        await self._check_room(total)
        return sorted(files)

    async def add(self, entry: Entry, offset: int, data: bytes) -> None:
        start = offset - offset % LARGEST_BLOB
        size = min(LARGEST_BLOB, entry.size - start)
        if offset == 0:
            del self._buffer[self._whole :]
            self._pieces = []
        if not size:
            self.done[entry.path] = (entry, StoredContent((), 0))
        elif offset == start:
            before, self._ends_after = self._grouping.add(entry.path, size, USUAL_DISK_GROUP)
            if before:
                await self.finish()
        self._buffer += data
        end = offset + len(data)
        if size and end == start + size:
            self._slices.append((entry, self._pieces, size, end == entry.size))
            self._whole += size
            if self._ends_after:
                await self.finish()
        if end == entry.size and ends_run(entry.path):
            self._grouping = Grouping()
            await self.finish()

    async def finish(self) -> None:
        data, slices = bytes(memoryview(self._buffer)[: self._whole]), self._slices
        self._buffer, self._whole, self._slices = bytearray(), 0, []
        if not slices:
            return
        try:
            blob, start = await self._put(data), 0
        except StoreError:
            self._pieces.clear()  # the start of a large file must not keep the disk full
            self._remove_unused()
            raise
        for entry, pieces, size, is_last in slices:
            pieces.append(Piece(blob, start, size))
            start += size
            if is_last:
                self.done[entry.path] = (entry, StoredContent(tuple(pieces), entry.size))
