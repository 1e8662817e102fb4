"""A reply that is written while its work runs."""

from __future__ import annotations

import asyncio

from ..v1.streams import StreamedResponse, Write


class Feed(StreamedResponse):
    """The work never waits for the reader. What it puts here is bounded by a cell's caps."""

    def __init__(self, media_type: str) -> None:
        self.media_type = media_type
        self.stop_with_reader: asyncio.Task[None] | None = None
        self._pieces: asyncio.Queue[bytes | None] | None = asyncio.Queue()
        super().__init__({"X-Accel-Buffering": "no"}, self._on_reader_gone)

    def put(self, piece: bytes | None) -> None:
        """None ends the reply."""
        if self._pieces:
            self._pieces.put_nowait(piece)

    async def _write_body(self, write: Write) -> None:
        while self._pieces and (piece := await self._pieces.get()):
            await write(piece)
            await asyncio.sleep(0)  # a write to a fast client never waits, and others need a turn

    def _on_reader_gone(self) -> None:
        self._pieces = None
        if self.stop_with_reader:
            self.stop_with_reader.cancel()
