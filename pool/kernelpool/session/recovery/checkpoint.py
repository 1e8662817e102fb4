"""A conversation's state as a value, and its file. See docs/reference/checkpoint-format.md."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from ...arguments import ContextArguments, LeaseArguments, check_language
from ...config import HostPath
from ...errors import LimitExceeded
from ...kernel.paths import is_relative_path
from ...kernel.transfer import Entry
from ...kernel_image.guest.frames import CHUNK
from ...limits import MAX_DISK_FILES, MIB
from ...text import one_line, strict
from ..history import MAX_BYTES, PastCell
from ..temp_blob import Blob, Span
from ..workspace.content import Content, CopiedFiles
from .variables import SavedVariables

VERSION = 1
PARTIAL_PREFIX = ".kernelpool-"
MALFORMED = (ValueError, TypeError, LookupError, OverflowError, RecursionError)

_MAGIC = re.compile(rb"kernelpool checkpoint (\d{1,9})\n")
_MAX_HEADER = 128 * MIB
_DIGEST_SIZE = hashlib.sha256().digest_size


@dataclass(frozen=True)
class SavedState:
    """All that is needed to go on with a conversation in a fresh sandbox."""

    image: str
    variables: SavedVariables | None = None
    files: CopiedFiles = field(default_factory=CopiedFiles)
    history: list[PastCell] = field(default_factory=list)
    notice: str = ""  # what was already missing when it was taken
    lost: tuple[str, ...] = ()  # "state" and "workspace", if that notice says they were lost
    born: float | None = None  # when a stored lease began, by the wall clock
    new: bool = False  # a stored session began empty, and has given no result yet
    arguments: LeaseArguments = field(default_factory=LeaseArguments)  # for the store alone
    # The id, language and cwd of each further kernel, and whether it had variables.
    contexts: tuple[tuple[str, str, str, bool], ...] = ()

    @property
    def size(self) -> int:
        variables = self.variables.size if self.variables else 0
        return variables + self.files.size + sum(cell["size"] for cell in self.history)

    @property
    def is_empty(self) -> bool:
        return not (self.variables or self.files)


class Checkpoint:
    """A session's variables and files at one moment, from `session.checkpoint()` or `load`.

    Restoring one runs code from it, in a sandbox only. The host never unpickles it.
    """

    def __init__(self, _state: SavedState) -> None:
        self._state = _state

    def __repr__(self) -> str:
        return f"<Checkpoint of {self.image}>"

    @property
    def image(self) -> str:
        """The image that it was taken in."""
        return self._state.image

    def save(self, path: HostPath) -> None:
        """Write it to a file that only its owner can read. The file appears whole or not at all."""
        write(self._state, Path(path).expanduser())

    @classmethod
    def load(cls, path: HostPath) -> Checkpoint:
        """Read a saved one. A file that is cut, corrupt or too new raises ValueError."""
        return cls(read(Path(path).expanduser()))


def state_of(checkpoint: object) -> SavedState | None:
    """What a caller's `restore=` holds."""
    if checkpoint is None:
        return None
    if not isinstance(checkpoint, Checkpoint):
        raise TypeError("restore takes a Checkpoint. For a file, use Checkpoint.load(path).")
    return checkpoint._state  # noqa: SLF001 - a public name would be part of the API


def _sections(state: SavedState) -> Iterator[bytes]:
    held = list(state.files.values())
    header = {
        "image": state.image,
        "notice": state.notice,
        "lost": state.lost,
        "born": state.born,
        "variables": state.variables.size if state.variables else None,
        "files": [[entry.path, entry.mode, span.size, entry.mtime] for entry, span in held],
        "history": state.history,
        "contexts": state.contexts,
    }
    yield f"kernelpool checkpoint {VERSION}\n{json.dumps(header)}\n".encode()
    yield from state.variables.chunks() if state.variables else ()
    for _, span in held:
        assert isinstance(span, Span)  # a Checkpoint holds its own copy
        yield from span.chunks()


def encode(state: SavedState) -> Iterator[bytes]:
    """The bytes of its file. Taking each may read the disk."""
    digest = hashlib.sha256()
    for piece in _sections(state):
        digest.update(piece)
        yield piece
    yield digest.digest()


def encoded_size(state: SavedState) -> int:
    variables = state.variables.size if state.variables else 0
    return len(next(_sections(state))) + variables + state.files.size + _DIGEST_SIZE


def write(state: SavedState, path: Path) -> None:
    try:
        fd, unfinished = tempfile.mkstemp(prefix=PARTIAL_PREFIX, dir=path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with open(fd, "wb") as file:
            file.writelines(encode(state))
            file.flush()
            os.fsync(fd)
        os.replace(unfinished, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(unfinished)
        raise


def read(path: Path) -> SavedState:
    with path.open("rb") as file:
        try:
            return _read(file)
        except _Unreadable as problem:
            raise ValueError(f"{path} {problem} The file was left as it is.") from None


class _Unreadable(Exception):
    pass


def _read(file: BinaryIO) -> SavedState:
    first = file.readline(40)
    if not (magic := _MAGIC.fullmatch(first)):
        raise _Unreadable("is not a kernelpool checkpoint, or was changed as if it were text.")
    if int(magic[1]) > VERSION:
        raise _Unreadable(
            f"is a checkpoint of format {int(magic[1])}, and this kernelpool reads up to format "
            f"{VERSION}. Upgrade kernelpool to a newer version."
        )
    line = file.readline(_MAX_HEADER)
    if not line.endswith(b"\n"):
        raise _Unreadable("is cut short: it ends inside its header.")
    digest, blob = hashlib.sha256(first + line), Blob()
    try:
        _check_bulk(line)
        state, size = parse(json.loads(line), blob)
    except MALFORMED:
        raise _Unreadable("is corrupt: its header is malformed.") from None
    while blob.size < size and (chunk := file.read(min(CHUNK, size - blob.size))):
        digest.update(chunk)
        blob.append(chunk)
    ending = file.read(_DIGEST_SIZE + 1)
    if (missing := size + _DIGEST_SIZE - blob.size - len(ending)) > 0:
        raise _Unreadable(f"is cut short: {missing:,} bytes are missing.")
    if ending != digest.digest():
        raise _Unreadable("is corrupt: its checksum does not match.")
    return state


def _check_bulk(line: bytes) -> None:
    """Parsed, "[[],[],…" takes thirty times its size. No state has this many values."""
    bare = line.replace(b"\\\\", b"").replace(b'\\"', b"")
    if bare.count(b'"') > MAX_BYTES:
        raise ValueError
    if (
        sum(map(len, bare.split(b'"')[::2])) > 2 * MAX_BYTES + 40 * MAX_DISK_FILES
    ):  # outside the strings
        raise ValueError


def _natural(value: object) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError
    return value


def _seconds(value: Any) -> float | None:
    if value is not None and not math.isfinite(value := float(value)):
        raise ValueError
    return None if value is None else float(value)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError
    return value


def parse(
    header: Any, blob: Blob, content: Callable[[int, int], Content] | None = None
) -> tuple[SavedState, int]:
    """The state, as spans of a blob that is yet to be filled, and that blob's size.

    For files that are held elsewhere, `content` gives one from its offset and size.
    """
    content = content or partial(Span, blob)
    size = header["variables"]
    variables = None if size is None else SavedVariables((Span(blob, 0, _natural(size)),))
    offset, files = size or 0, CopiedFiles()
    for path, mode, size, mtime in header["files"]:
        entry = Entry(_text(path), _natural(mode) & 0o177777, _natural(size), _natural(mtime))
        if not is_relative_path(path) or stat.S_IFMT(entry.mode) not in (
            stat.S_IFREG,
            stat.S_IFDIR,
        ):
            raise ValueError
        files[path] = (entry, content(offset, size))
        offset += size
    history = [_past(cell) for cell in header["history"]]
    born = _seconds(header["born"])
    image, notice = one_line(_text(header["image"])), one_line(_text(header["notice"]), 2000)
    lost = tuple(part for part in ("state", "workspace") if part in header.get("lost", ()))
    state = SavedState(image, variables, files, history, notice, lost, born)
    return replace(state, contexts=tuple(map(_context, header.get("contexts", ())))), offset


def _context(row: Any) -> tuple[str, str, str, bool]:
    id, language, cwd, had_variables = row
    try:
        checked = ContextArguments(language, cwd)
    except LimitExceeded:
        raise ValueError from None
    return check_language(id), checked.language, checked.cwd, had_variables is True


def _past(cell: Any) -> PastCell:
    cell = strict(cell, depth=-2)  # the outputs within it get the depth that they had
    if not all(isinstance(output, dict) for output in cell["outputs"]):
        raise ValueError
    return PastCell(
        number=_natural(cell["number"]),
        code=str(cell["code"]),
        status=str(cell["status"]),
        notice=cell["notice"] and str(cell["notice"]),
        outputs=list(cell["outputs"]),
        size=_natural(cell["size"]),
        started=_seconds(cell.get("started")),
        seconds=_seconds(cell.get("seconds")),
    )
