"""The frame codec, used by the host, the supervisor and the kernel. It does no I/O.

A frame is a 13-byte header (kind, id, two lengths), a small JSON object, and a body of bytes.
"""

from __future__ import annotations

import json
import struct
from typing import Any, NamedTuple

# To the sandbox.
REQUEST = 1  # a Jupyter shell request: meta has its type, the body its content and buffers
INPUT = 2  # the answer to input()
INTERRUPT = 3
STOP = 4  # kill everything but the supervisor
CALL = 5  # an operation of the supervisor's own, such as reading a file
PING = 6
# From the sandbox.
STDOUT = 16
STDERR = 17
MESSAGE = 18  # a Jupyter message, laid out as a request is
CHANGES = 19  # the files that the request changed
DONE = 20  # the request has ended: the body is the reply's content
DIED = 21
RETURN = 22  # the answer to a CALL
# Both ways, but for OPEN: a connection made inside the sandbox. See `tunnels`.
OPEN = 24
DATA = 25
ACK = 26
CLOSE = 27
CHILD = 28  # both ways: frames of a command or a further kernel. See `children`.
# From the kernel to the supervisor.
SYNC = 32

TUNNEL_KINDS = frozenset({OPEN, DATA, ACK, CLOSE})
KINDS = TUNNEL_KINDS | frozenset(
    {REQUEST, INPUT, INTERRUPT, STOP, CALL, PING}
    | {STDOUT, STDERR, MESSAGE, CHANGES, DONE, DIED, RETURN, CHILD, SYNC}
)
MAX_META = 64 * 1024
MAX_PER_CELL = 100_000
CHUNK = 512 * 1024
TUNNEL_CHUNK = 64 * 1024
TUNNEL_WINDOW = 4
# What `structured=True` adds to a displayed item.
TABLE_TYPE = "application/vnd.kernelpool.table+json"
CHART_TYPE = "application/vnd.kernelpool.chart+json"
# What a cell of E2B's SDK gets in place of the table.
E2B_DATA_TYPE = "application/vnd.kernelpool.e2b-data+json"
E2B_JSON_TYPE = "application/vnd.kernelpool.e2b-value+json"

_HEADER = struct.Struct("!BIII")
HEADER_SIZE = _HEADER.size
_to_json = json.JSONEncoder(separators=(",", ":")).encode
_from_json = json.JSONDecoder().decode


class FrameError(Exception):
    """The peer sent something that the protocol does not allow. The stream cannot go on."""


class Frame(NamedTuple):
    kind: int
    id: int
    meta: dict[str, Any]
    body: bytes


def encode(kind: int, id: int = 0, meta: dict[str, Any] | None = None, body: bytes = b"") -> bytes:
    packed = dump(meta) if meta else b""
    return b"".join((_HEADER.pack(kind, id, len(packed), len(body)), packed, body))


def dump(value: object) -> bytes:
    return _to_json(value).encode()


def load(data: bytes | bytearray) -> dict[str, Any]:
    """Parse a JSON object that came from the peer."""
    try:
        value = _from_json(data.decode())
    except (ValueError, RecursionError):
        raise FrameError("malformed JSON") from None
    if not isinstance(value, dict):
        raise FrameError("JSON that is not an object")
    return value


def split_buffers(frame: Frame) -> tuple[bytes, list[bytes]]:
    """A message's content and its binary buffers, whose sizes are in the frame's meta."""
    sizes = frame.meta.get("buffers")
    if not sizes:
        return frame.body, []
    if not isinstance(sizes, list) or not all(type(n) is int and n >= 0 for n in sizes):
        raise FrameError("malformed buffer sizes")
    start = len(frame.body) - sum(sizes)
    if start < 0:
        raise FrameError("buffers that are longer than their frame")
    content, buffers = frame.body[:start], []
    for size in sizes:
        buffers.append(frame.body[start : start + size])
        start += size
    return content, buffers


class Decoder:
    """Turns a byte stream into frames. It refuses a bad header before it holds any of the body."""

    def __init__(self, max_body: int) -> None:
        self._max_body = max_body
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        buffer = self._buffer
        buffer += data
        frames, start = [], 0
        while len(buffer) - start >= HEADER_SIZE:
            kind, id, meta_size, body_size = _HEADER.unpack_from(buffer, start)
            if kind not in KINDS:
                raise FrameError(f"a frame of unknown kind {kind}")
            if meta_size > MAX_META or body_size > self._max_body:
                raise FrameError(f"a frame of {meta_size + body_size} bytes")
            middle = start + HEADER_SIZE + meta_size
            end = middle + body_size
            if end > len(buffer):
                break
            meta = load(buffer[middle - meta_size : middle]) if meta_size else {}
            frames.append(Frame(kind, id, meta, bytes(memoryview(buffer)[middle:end])))
            start = end
        del buffer[:start]
        return frames
