"""Paths in the workspace: those that the caller gives, and those that a sandbox reports."""

from __future__ import annotations

import errno
import os
import posixpath
import re
from pathlib import PurePath
from typing import Any

from ..kernel_image.guest import frames
from ..kernel_image.guest.frames import FrameError
from ..limits import MAX_PATH_BYTES
from ..spec import WORKSPACE, WORKSPACE_ALIAS

# Python spells the bytes of a name that is not UTF-8 as U+DC80 to U+DCFF; no others can be one.
_IMPOSSIBLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")


def is_relative_path(path: str) -> bool:
    """Whether the path, joined to a folder, names something inside that folder."""
    return (
        not _IMPOSSIBLE.search(path)
        and len(path.encode(errors="surrogateescape")) <= MAX_PATH_BYTES
        and all(part not in ("", ".", "..") for part in path.split("/"))
    )


def workspace_path(path: str | os.PathLike[str]) -> str:
    """The caller's path, relative to the workspace; the workspace itself is ""."""
    given = path.as_posix() if isinstance(path, PurePath) else os.fspath(path)
    if not isinstance(given, str):
        raise TypeError(f"A path must be text, not {type(given).__name__}.")
    if _IMPOSSIBLE.search(given):
        raise OSError(errno.EINVAL, "No file can have this name", given)
    full = posixpath.normpath(posixpath.join(WORKSPACE, given))
    if f"{full}/".startswith(f"{WORKSPACE_ALIAS}/"):
        full = WORKSPACE + full.removeprefix(WORKSPACE_ALIAS)
    if full != WORKSPACE and not full.startswith(WORKSPACE + "/"):
        message = f"The path leaves {WORKSPACE}; give one that is inside it"
        raise PermissionError(errno.EACCES, message, given)
    relative = full[len(WORKSPACE) + 1 :]
    if relative and not is_relative_path(relative):
        message = f"The path is longer than {MAX_PATH_BYTES} bytes"
        raise OSError(errno.ENAMETOOLONG, message, given[:100])
    return relative


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and name else folder or name


def rows_of(body: bytes, types: tuple[type, ...], most: int) -> list[list[Any]]:
    """A table from a sandbox, checked for its shape. Its numbers fit 64 bits."""
    # Counted before parsing: a body of "[[],[],…" would take thirty times its size.
    if len(body) - len(body.translate(None, b",[{")) > most * 7 + 1_000_000:
        raise FrameError("a table with too many values")
    rows = frames.load(body).get("rows")
    if not isinstance(rows, list) or len(rows) > most:
        raise FrameError("a table with too many rows")
    for row in rows:
        if not isinstance(row, list) or tuple(map(type, row)) != types:
            raise FrameError("a malformed row")
        if not all(0 <= value < 2**63 for value in row if isinstance(value, int)):
            raise FrameError("a number out of range")
    return rows
