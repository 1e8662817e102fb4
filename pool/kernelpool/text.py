"""Makes a sandbox's text safe to encode, to print and to show to a model."""

from __future__ import annotations

import math
import re
from typing import Any

MAX_DEPTH = 64

_ESCAPES = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours and cursor movement
    r"|\x1b[\]PX^_][^\x07\x1b\n]*(?:\x07|\x1b\\)"  # titles, links and other strings
    r"|\x1b[ -/]*[0-~]"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
)
_SURROGATES = re.compile("[\ud800-\udfff]")


def encodable(text: str) -> str:
    return text if text.isascii() else _SURROGATES.sub("\ufffd", text)


def strict(value: Any, depth: int = 0) -> Any:
    """Parsed JSON with no NaN, no lone surrogate and no nesting that could exhaust a stack."""
    if isinstance(value, str):
        return encodable(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict | list) and depth >= MAX_DEPTH:
        return None
    if isinstance(value, dict):
        return {encodable(key): strict(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list):
        return [strict(item, depth + 1) for item in value]
    return value


def without_escapes(text: str) -> str:
    return _ESCAPES.sub("", text)


def one_line(text: str, size: int = 300) -> str:
    line = " ".join(without_escapes(encodable(text[: size * 8])).split())
    return line if len(line) <= size else line[: size - 1] + "…"


def shorten(text: str, size: int) -> str:
    """At most `size` characters, cut in the middle."""
    if len(text) <= size:
        return text
    room = size - len(f"\n[… {len(text):,} characters cut …]\n")
    if room < 2:
        return text[: max(size - 1, 0)] + "…"[: max(size, 0)]
    head, tail = text[: room - room // 2], text[-(room // 2) :]
    return f"{head}\n[… {len(text) - room:,} characters cut …]\n{tail}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(names: list[str], most: int = 5) -> str:
    shown = ", ".join(one_line(name, 80) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
