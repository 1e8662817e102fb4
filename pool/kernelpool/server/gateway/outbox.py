"""What waits to be sent to one websocket."""

from __future__ import annotations

import asyncio
import json

from ...jupyter.bridge import Packet
from ...tasks import resolve
from ...text import encodable


def frame_of(packet: Packet) -> str:
    # No binary frames: jupyter_server's gateway client decodes each frame as text, or stops.
    packet = packet | {"buffers": []}
    return encodable(json.dumps(packet, ensure_ascii=False, separators=(",", ":")))


class Outbox:
    """Once it would hold over `most` characters it takes no more, and `overflowed` is done."""

    def __init__(self, most: int) -> None:
        self.overflowed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._frames: asyncio.Queue[str] = asyncio.Queue()
        self._room = most

    def put(self, frame: str) -> None:
        """An empty frame marks the end."""
        self._room -= len(frame)
        if self._room < 0:
            resolve(self.overflowed, None)
        if not self.overflowed.done():
            self._frames.put_nowait(frame)

    def discard(self) -> None:
        """A request that is still queued holds on to its outbox."""
        self._frames, self._room = asyncio.Queue(), -1

    async def take(self) -> str:
        frame = await self._frames.get()
        self._room += len(frame)
        return frame
