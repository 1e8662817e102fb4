"""Images that a client will take. The host reads only their headers; a sandbox scales them."""

from __future__ import annotations

import base64
import re
import struct
from typing import NamedTuple

from mcp import types

from ...errors import KernelPoolError
from ...kernel import Message
from ...session import LocalSession
from ...session.execution.cell import Cell
from ...text import one_line

MAX_SIDE = 2000
# As base64 this fits a kernel's reply, however low the limit on output is.
_MAX_SCALED = 380_000
_JPEG_SIZES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}  # the markers that start a frame


class Header(NamedTuple):
    mime: str
    width: int
    height: int


class NotShown(ValueError):
    """Says why."""


def header_of(data: bytes) -> Header | None:
    """By the bytes, not by the sandbox's word: a model's API refuses a whole conversation over one
    mislabelled image."""
    try:
        if data.startswith(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"):
            return Header("image/png", *struct.unpack_from(">II", data, 16))
        if re.match(rb"GIF8[79]a", data):
            return Header("image/gif", *struct.unpack_from("<HH", data, 6))
        if data.startswith(b"\xff\xd8\xff"):
            return _jpeg_header(data)
        if re.match(rb"(?s)RIFF....WEBPVP8", data):
            return _webp_header(data)
    except struct.error:
        pass
    return None


def _jpeg_header(data: bytes) -> Header | None:
    at = 2
    for _ in range(1000):
        start, marker, length = struct.unpack_from(">BBH", data, at)
        if start != 0xFF:
            break
        if marker in _JPEG_SIZES:
            height, width = struct.unpack_from(">HH", data, at + 5)
            return Header("image/jpeg", width, height)
        at += 1 if marker == 0xFF else 2 + length
    return None


def _webp_header(data: bytes) -> Header:
    if data[15:16] == b"X":
        width, height = (
            int.from_bytes(n, "little") + 1 for n in struct.unpack_from("3s3s", data, 24)
        )
    elif data[15:16] == b"L":
        (bits,) = struct.unpack_from("<I", data, 21)
        width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    else:
        width, height = (n & 0x3FFF for n in struct.unpack_from("<HH", data, 26))
    return Header("image/webp", width, height)


def _content(data: bytes, size: int) -> types.ImageContent | None:
    header = header_of(data)
    if not header or len(data) > size or not all(0 < side <= MAX_SIDE for side in header[1:]):
        return None
    return types.ImageContent(data=base64.b64encode(data).decode(), mime_type=header.mime)


async def fit(session: LocalSession, data: bytes, size: int, path: str = "") -> types.ImageContent:
    """The image in at most `size` bytes. With a `path`, `data` need only be the file's start."""
    if not header_of(data):
        raise NotShown("it is not a PNG, JPEG, GIF or WebP")
    if content := _content(data, size):
        return content
    await session.kernel()
    limit = session.settings.limits.memory
    request = {
        "op": "scale",
        "side": MAX_SIDE,
        "size": min(size, _MAX_SCALED),
        "free": limit * 9 // 10 - (await session.memory() or limit // 2) - 4 * len(data),
    } | ({"path": path} if path else {"data": base64.b64encode(data).decode()})
    cell = Cell(
        Message("kernelpool_request", request), session.settings.control_timeout, quiet=True
    )
    result = await session.request(cell)
    try:
        content = _content(base64.b64decode((cell.reply or {}).get("data", "")), size)
    except (TypeError, ValueError):
        content = None
    if not content:
        cause = one_line(result.error.value, 120) if result.error else "the sandbox gave none back"
        raise NotShown(f"it is too large, and could not be scaled down ({cause})")
    return content


async def fit_all(
    session: LocalSession, images: list[bytes], size: int
) -> tuple[list[types.ImageContent], list[str]]:
    """Those that can be shown in `size` bytes together, in order, and why each other one cannot."""
    shown, reasons = {}, []
    by_size = sorted(range(len(images)), key=lambda n: len(images[n]))
    for done, n in enumerate(by_size):  # what the small ones leave goes to the large ones
        try:
            shown[n] = await fit(session, images[n], size // (len(images) - done))
            size -= len(shown[n].data) * 3 // 4
        except (NotShown, KernelPoolError) as reason:  # the cell's own result must still arrive
            reasons.append(str(reason))
    return [shown[n] for n in sorted(shown)], reasons
