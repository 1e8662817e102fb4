"""One cell's output on its way to the host, in order and within the caps. It does no I/O."""

from __future__ import annotations

from collections import deque
from itertools import islice
from typing import Any

from . import frames
from .frames import Frame

# At each end of a cell's output, this many changes of stream keep their exact order.
_HEAD_ENTRIES, _TAIL_ENTRIES = 8000, 2000
_MESSAGE_OVERHEAD = 100
_LAST_UPDATES, _LAST_UPDATE_SIZE = 16, 2**18
_NEW_OUTPUTS = ("display_data", "execute_result", "error")

_Entry = tuple[int, bytearray]  # a stream's kind and text, or MESSAGE and an encoded frame


class Outbox:
    """Printed text keeps its head and its tail; other messages are kept or dropped whole.

    The head can leave at once. Once it is full, everything waits for the end of the cell, because
    only then is it known which text is the tail. Where the two streams alternate thousands of
    times, the text in the middle is gathered by stream, so that all of it fits in few outputs.
    """

    def __init__(self, output: int, rich_output: int, max_outputs: int) -> None:
        self._caps = (output, rich_output, max_outputs)
        self._ready: list[_Entry] = []
        self._renew()

    def _renew(self) -> None:
        output, self._rich_room, self._slots = self._caps
        self._head_room = output // 2
        self._tail_room = output - self._head_room
        self._text_room = output
        self._switches_left = _HEAD_ENTRIES
        self._gathered: deque[_Entry] = deque()  # the start of the tail
        self._tail: deque[_Entry] = deque()
        self._passed: list[_Entry] = []  # messages that the tail has moved past
        self._essential: dict[str, Frame] = {}  # what must arrive even past the caps
        self._frames_left = frames.MAX_PER_CELL - 3 * _TAIL_ENTRIES
        self._just_cleared = False
        self._last_kind = 0
        self._cut: dict[int, int] = {}
        self._dropped: dict[str, int] = {}  # by the cap that did it
        self._clipped = False

    @property
    def has_ready(self) -> bool:
        return bool(self._ready)

    def add_text(self, kind: int, data: bytes) -> None:
        if kind != self._last_kind:
            self._last_kind = kind
            self._switches_left -= 1
        if self._switches_left < 0 or self._frames_left <= 0:
            self._tail_room += self._head_room
            self._head_room = 0
        if self._head_room:
            split = len(data)
            if split >= self._head_room:
                split = self._head_room
                while 0 < split < len(data) and _continues(data[split]):
                    split -= 1
                self._tail_room += self._head_room - split
                self._head_room = split
            self._frames_left -= not self._ready or self._ready[-1][0] != kind
            _append(self._ready, kind, data[:split])
            self._head_room -= split
            data = data[split:]
        if data:
            _append(self._tail, kind, data)
            self._tail_room -= len(data)
            self._trim()

    def add_message(self, frame: Frame) -> None:
        """`frame.meta["text"]` is how many of its bytes are plain text; the rest is rich."""
        kind, text = frame.meta["type"], frame.meta.pop("text", 0)
        clipped = frame.meta.pop("clipped", False)
        self._drop("rich_output", frame.meta.pop("dropped", 0))
        rich = max(len(frame.body) - text, 0) + (0 if text else _MESSAGE_OVERHEAD)
        is_new = kind in _NEW_OUTPUTS
        # An update, or a display after a clear, takes the place of what was shown before.
        slot = frame.meta.pop("display", "cleared" if self._just_cleared and is_new else None)
        self._just_cleared = kind == "clear_output"
        if cap := self._exceeded(is_new, text, rich):
            if kind in ("execute_result", "error"):
                self._keep_outcome(frame, cap, had_rich=rich > 0)
            elif slot and len(frame.body) <= _LAST_UPDATE_SIZE and self._has_slot(slot):
                self._essential[f"display {slot}"] = frame
            else:
                self._drop(cap, 1)
                return
            self._clipped |= clipped
            return
        self._clipped |= clipped
        self._text_room -= text
        self._rich_room -= rich
        if is_new:
            self._slots -= 1
            self._last_kind = 0
        self._frames_left -= 1
        self._essential.pop(f"display {slot}" if slot else kind, None)
        entry = (frames.MESSAGE, bytearray(frames.encode(*frame)))
        (self._tail if self._tail else self._ready).append(entry)

    def _exceeded(self, is_new: bool, text: int, rich: int) -> str | None:
        if rich > self._rich_room:
            return "rich_output"
        if text > self._text_room:
            return "output"
        if is_new and self._slots <= 0:
            return "outputs"
        return "messages" if self._frames_left <= 0 else None

    def _drop(self, cap: str, items: int) -> None:
        if items:
            self._dropped[cap] = self._dropped.get(cap, 0) + items

    def _has_slot(self, slot: str) -> bool:
        return f"display {slot}" in self._essential or len(self._essential) < _LAST_UPDATES

    def _keep_outcome(self, frame: Frame, cap: str, had_rich: bool) -> None:
        # However much came before them, a cell's value and its error must arrive.
        if had_rich:
            content = frames.load(frame.body)
            content["data"] = {"text/plain": content["data"].get("text/plain", "")}
            content["metadata"] = {}
            frame = frame._replace(body=frames.dump(content))
        self._drop(cap, had_rich or frame.meta["type"] in self._essential)
        self._essential[frame.meta["type"]] = frame

    def _trim(self) -> None:
        while len(self._tail) > _TAIL_ENTRIES:
            self._gather(*self._tail.popleft())
        while self._tail_room < 0:
            oldest = self._gathered or self._tail
            kind, data = oldest[0]
            if kind == frames.MESSAGE:
                self._passed.append(oldest.popleft())
                continue
            size = min(-self._tail_room, len(data))
            while size < len(data) and _continues(data[size]):
                size += 1
            del data[:size]
            self._tail_room += size
            self._cut[kind] = self._cut.get(kind, 0) + size
            if not data:
                oldest.popleft()

    def _gather(self, kind: int, data: bytearray) -> None:
        """Add text to its stream's last entry, unless a message has come since."""
        if kind != frames.MESSAGE:
            for earlier_kind, earlier in islice(reversed(self._gathered), 2):
                if earlier_kind == frames.MESSAGE:
                    break
                if earlier_kind == kind:
                    earlier.extend(data)
                    return
            self._frames_left -= 1
        self._gathered.append((kind, data))

    def take(self) -> bytes:
        """The frames that can leave now."""
        ready, self._ready = self._ready, []
        return b"".join(
            data if kind == frames.MESSAGE else _text_frames(kind, data) for kind, data in ready
        )

    def finish(self) -> tuple[bytes, dict[str, Any]]:
        """All that is left of the cell's output, and what the caps took. The caps start anew."""
        self._ready += self._passed
        for kind, size in self._cut.items():
            self._ready.append((kind, bytearray(f"\n[… {size:,} bytes cut …]\n".encode())))
        self._ready += (*self._gathered, *self._tail)
        rest = self.take() + b"".join(frames.encode(*frame) for frame in self._essential.values())
        losses = {
            "cut": sum(self._cut.values()) or int(self._clipped),
            "dropped": sum(self._dropped.values()),
            "caps": list(self._dropped),
        }
        self._renew()
        return rest, {name: count for name, count in losses.items() if count}


def _continues(byte: int) -> bool:
    """Whether a cut before this byte would split a UTF-8 character."""
    return byte & 0xC0 == 0x80


def _append(entries: list[_Entry] | deque[_Entry], kind: int, data: bytes) -> None:
    if entries and entries[-1][0] == kind:
        entries[-1][1].extend(data)
    elif data:
        entries.append((kind, bytearray(data)))


def _text_frames(kind: int, data: bytearray) -> bytes:
    starts = range(0, len(data), frames.CHUNK)
    return b"".join(frames.encode(kind, body=bytes(data[i : i + frames.CHUNK])) for i in starts)
