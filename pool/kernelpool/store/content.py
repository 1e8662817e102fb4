"""Files whose bytes stay in the store's blobs until they are read."""

from __future__ import annotations

import bisect
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from ..kernel_image.guest.frames import CHUNK
from .manifest import Ref

Read = Callable[[Ref], Awaitable[bytes]]


@dataclass(eq=False)
class StoredBlob:
    """A key's owner keeps a blob for as long as such an object of it is alive."""

    ref: Ref
    read: Read


class Piece(NamedTuple):
    blob: StoredBlob
    start: int
    size: int


class StoredContent(NamedTuple):
    pieces: tuple[Piece, ...]
    size: int

    async def stream(self, start: int = 0, end: int | None = None) -> AsyncIterator[bytes]:
        """It reads only the blobs that hold these bytes."""
        offset, end = 0, self.size if end is None else end
        for blob, inside, size in self.pieces:
            first, last = max(start - offset, 0), min(end - offset, size)
            if first < last:
                data = await blob.read(blob.ref)
                for at in range(inside + first, inside + last, CHUNK):
                    yield data[at : min(at + CHUNK, inside + last)]
            offset += size


def cutter(blobs: list[StoredBlob]) -> Callable[[int, int], StoredContent]:
    """Gives the part of these blobs, end to end, that has an offset and a size."""
    ends = list(accumulate(blob.ref.size for blob in blobs))

    def cut(offset: int, size: int) -> StoredContent:
        pieces, end = [], offset + size
        while offset < end:
            blob = blobs[index := bisect.bisect(ends, offset)]
            length = min(end, ends[index]) - offset
            pieces.append(Piece(blob, offset - ends[index] + blob.ref.size, length))
            offset += length
        return StoredContent(tuple(pieces), size)

    return cut


def keeping_last(read: Read) -> Read:
    """Small files share a blob, and are read in its order."""
    last: tuple[Ref | None, bytes] = (None, b"")

    async def cached(ref: Ref) -> bytes:
        nonlocal last
        if last[0] != ref:
            last = (ref, await read(ref))
        return last[1]

    return cached
