"""What waits to be sent to one websocket."""

from __future__ import annotations

import asyncio
import json
from collections import deque

from ...jupyter.bridge import Packet
from ...tasks import resolve
from ...text import encodable

# JSON spells a character with at most six bytes, and AutoGen hangs up on a frame over 1 MiB.
TEXT_PER_FRAME = 160_000


def frames_of(packet: Packet) -> list[str]:
    # No binary frames: jupyter_server's gateway client decodes each frame as text, or stops.
    packet = packet | {"buffers": []}
    packets = [packet]
    text = packet["content"].get("text", "") if packet["msg_type"] == "stream" else ""
    if len(text) > TEXT_PER_FRAME:
        starts = range(0, len(text), TEXT_PER_FRAME)
        packets = [with_text(packet, text[at : at + TEXT_PER_FRAME], at) for at in starts]
    return [encodable(json.dumps(p, ensure_ascii=False, separators=(",", ":"))) for p in packets]


def with_text(packet: Packet, text: str, serial: int) -> Packet:
    """A `stream` message like this one, with an id of its own."""
    id, content = {"msg_id": f"{packet['msg_id']}_{serial}"}, packet["content"] | {"text": text}
    return packet | id | {"header": packet["header"] | id, "content": content}


class Outbox:
    """Once it holds over `most` characters it drops them all, and `overflowed` is done."""

    def __init__(self, most: int) -> None:
        self.overflowed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._frames: deque[str] = deque()
        self._room = most
        self._changed = asyncio.Event()
        self._is_open = True

    def put(self, frames: list[str]) -> None:
        if not self._is_open:
            return
        self._frames += frames
        self._room -= sum(map(len, frames))
        self._changed.set()
        if self._room < 0:
            self.discard()
            resolve(self.overflowed, None)

    def close(self) -> None:
        """What it holds can still be taken."""
        self._is_open = False
        self._changed.set()

    def discard(self) -> None:
        self._frames.clear()
        self.close()

    async def take(self) -> str | None:
        while self._is_open and not self._frames:
            self._changed.clear()
            await self._changed.wait()
        if not self._frames:
            return None
        self._room += len(self._frames[0])
        return self._frames.popleft()
