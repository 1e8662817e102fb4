"""Reads text files as editors and shells save them."""

from __future__ import annotations

import json
import re
import sys
import tokenize
from pathlib import Path

from .limits import MAX_CODE_BYTES, format_size

_FIX = "Save it as UTF-8."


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


def decode_requirements(data: bytes) -> str:
    # A legacy code page can only show in comments, as package names are ASCII. Joining files
    # leaves byte order marks in the middle.
    return data.decode(json.detect_encoding(data), errors="replace").replace("\ufeff", "")


def decode(data: bytes, name: str) -> str:
    """Text with plain newlines: by its byte order mark, else its `# coding:` line, else UTF-8."""
    encoding: str = json.detect_encoding(data)
    try:
        if encoding not in ("utf-8-sig", "utf-16", "utf-32"):  # those that a mark names
            # tokenize insists on UTF-8 in the lines up to the declaration; Python itself does not.
            head = data[:4096].decode("ascii", "replace").encode().splitlines(keepends=True)
            encoding = tokenize.detect_encoding(iter(head).__next__)[0]
        text = data.decode(encoding)
    except (SyntaxError, LookupError) as error:
        unknown = str(error).split()[-1] if isinstance(error, SyntaxError) else encoding
        raise ValueError(f"{name} names the unknown encoding {unknown}. {_FIX}") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{name}, line {line}, is not {encoding} text. {_FIX}") from None
    if "\0" in text:
        raise ValueError(f"{name} is not text: it holds NUL bytes. {_FIX}")
    return re.sub(r"\r\n?", "\n", text)
