"""Scales an image down for a client with limits. The host decodes no image of a sandbox's."""

from __future__ import annotations

import base64
import importlib
import io
from typing import Any

_BYTES_PER_PIXEL = 10  # the image, a copy in another mode, and the smaller ones


def scale(
    shell: Any, side: int, size: int, free: int, data: str = "", path: str = ""
) -> dict[str, Any]:
    """At most `side` pixels a side and `size` bytes, from base64 or from a file.

    `free` is the memory that it may use.
    """
    pillow = importlib.import_module("PIL.Image")
    with pillow.open(path or io.BytesIO(base64.b64decode(data))) as image:
        image.draft(None, (side, side))  # a JPEG can be decoded at a fraction of its size
        # Showing an image must not cost the conversation its variables.
        if image.width * image.height * _BYTES_PER_PIXEL > free:
            raise MemoryError("too little memory is free to scale it")
        is_photo = image.format == "JPEG"
        small = image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGBA")
        small.thumbnail((side, side), pillow.Resampling.LANCZOS)
        small = importlib.import_module("PIL.ImageOps").exif_transpose(small)
    encoded = b"" if is_photo else _encode(small, "PNG")
    if not encoded or len(encoded) > size:
        flat = pillow.new("RGB", small.size, "white")
        flat.paste(small, mask=small if small.mode == "RGBA" else None)
        while len(encoded := _encode(flat, "JPEG", quality=85)) > size and max(flat.size) > 16:
            longest = max(int(max(flat.size) * min((size / len(encoded)) ** 0.5, 0.9)), 16)
            flat.thumbnail((longest, longest), pillow.Resampling.LANCZOS)
    return {"data": base64.b64encode(encoded).decode()}


def _encode(image: Any, format: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
