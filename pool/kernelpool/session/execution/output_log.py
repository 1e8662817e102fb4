"""What a command has printed, byte for byte, to be read from any offset. It does no I/O."""

from __future__ import annotations

import bisect
import codecs
from typing import NamedTuple

from ...kernel_image.guest.frames import MAX_PER_CELL, FrameError
from ...result import Output

_MERGE_BYTES = 2**16
_CHUNK_OVERHEAD = 200  # what Python spends on one
_CUT_NOTES = 1024


class Chunk(NamedTuple):
    stream: str
    data: bytes
    offset: int  # of its first byte, counting both streams
    before: bytes  # the stream's last three bytes before it, which may begin a character

    def text(self, final: bool = False) -> str:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(self.before)
        return decoder.decode(self.data, final)


class OutputLog:
    """If it `slides`, it keeps the latest `size` bytes. If not, the guest must send no more."""

    def __init__(self, size: int, *, slides: bool) -> None:
        self.end = 0
        self._size, self._slides = size, slides
        self._chunks: list[Chunk] = []
        self._pieces = 0  # merged here, but each is an output of its own in a job or a queue
        self._last = {"stdout": b"", "stderr": b""}

    @property
    def start(self) -> int:
        return self._chunks[0].offset if self._chunks else self.end

    def add(self, stream: str, data: bytes) -> None:
        chunks = self._chunks
        if chunks and chunks[-1].stream == stream and len(chunks[-1].data) < _MERGE_BYTES:
            chunks[-1] = chunks[-1]._replace(data=chunks[-1].data + data)
        elif data:
            chunks.append(Chunk(stream, data, self.end, self._last[stream]))
        self._last[stream] = (self._last[stream] + data[-3:])[-3:]
        self.end += len(data)
        if not self._slides:
            self._pieces += 1
            if self.end > self._size + _CUT_NOTES or self._pieces > MAX_PER_CELL:
                raise FrameError("more output than the caps allow")
            return
        while len(chunks) > 1 and (
            self.end - chunks[1].offset >= self._size or len(chunks) * _CHUNK_OVERHEAD > self._size
        ):
            del chunks[0]

    def since(self, offset: int) -> list[Chunk]:
        if offset >= self.end:
            return []
        index = bisect.bisect_right(self._chunks, offset, key=lambda chunk: chunk.offset)
        first, *rest = self._chunks[max(index - 1, 0) :]
        if (skip := offset - first.offset) > 0:
            before = (first.before + first.data[max(skip - 3, 0) : skip])[-3:]
            first = Chunk(first.stream, first.data[skip:], offset, before)
        return [first, *rest]

    def outputs(self, offset: int, final: bool = False) -> list[Output]:
        """In nbformat's shape. `final` is for a command that has ended."""
        chunks = self.since(offset)
        pieces = [(chunk.stream, chunk.text()) for chunk in chunks]
        if chunks and (missed := chunks[0].offset - offset):
            pieces.insert(0, (chunks[0].stream, f"[… {missed:,} bytes cut …]\n"))
        if final:
            pieces += [(s, Chunk(s, b"", 0, last).text(True)) for s, last in self._last.items()]
        return [{"output_type": "stream", "name": s, "text": text} for s, text in pieces if text]
