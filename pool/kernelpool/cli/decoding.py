"""Reads text files as editors and shells save them."""

from __future__ import annotations

import codecs
import re
import sys
from pathlib import Path

from ..limits import MAX_CODE_BYTES, format_size

# UTF-32 comes first, as its mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_CODING_LINE = re.compile(rb"(?:[ \t\f]*(?:#.*)?\n)??[ \t\f]*#.*?coding[:=][ \t]*([-\w.]+)")


def read_bounded(file: Path | None) -> bytes:
    """A file's bytes, or with None those of stdin. Either may be a pipe that never ends."""
    if file is None:
        data = sys.stdin.buffer.read(MAX_CODE_BYTES + 1) if sys.stdin else b""
    else:
        with file.open("rb") as stream:
            data = stream.read(MAX_CODE_BYTES + 1)
    if len(data) > MAX_CODE_BYTES:
        raise ValueError(
            f"{file or 'Standard input'} is over {format_size(MAX_CODE_BYTES)}, which is too long "
            "for code or settings. Keep data in a file of its own."
        )
    return data


def decode(data: bytes, name: str) -> str:
    """Text with plain newlines: by its byte order mark, else its `# coding:` line, else UTF-8."""
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    if encoding is None:
        declared = _CODING_LINE.match(re.sub(rb"\r\n?", b"\n", data[:4096]))
        encoding = declared[1].decode() if declared else "utf-8"
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(
            f"{name} names the unknown encoding {encoding}. Save it as UTF-8."
        ) from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{name}, line {line}, is not {encoding} text. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{name} is not text: it holds NUL bytes. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text)
