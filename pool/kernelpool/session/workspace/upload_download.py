"""The host's side of an upload or a download."""

from __future__ import annotations

import contextlib
import errno
import re
import secrets
import stat
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import IO, BinaryIO

from ...errors import LimitExceeded
from ...kernel.paths import join, workspace_path
from ...kernel.transfer import Entry, Upload
from ...kernel_image.guest.frames import CHUNK
from ...limits import KIB, MAX_DISK_FILES
from ...tasks import in_thread

# A switch to a thread costs more than a small file does, so several share one.
_BATCH = 64
_SMALL = 16 * KIB

# Windows reads these as a path, a stream or a device, or drops a part of them.
_NOT_ON_WINDOWS = re.compile(
    r'[\\:*?"<>|\0-\x1f]|[. ]\Z|\A(CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[1-9¹²³]) *(\.|\Z)',
    re.IGNORECASE,
)
_JUNCTION = 0xA0000003  # IO_REPARSE_TAG_MOUNT_POINT


def plan_upload(source: Path, target: str, most: int) -> list[tuple[Entry, Path]]:
    """What an upload would send. In a folder it follows no link: that could lead to a secret."""
    found: list[tuple[Entry, Path]] = []
    pending = [(source, target, source.stat())]
    while pending:
        path, name, info = pending.pop()
        if stat.S_ISDIR(info.st_mode):
            found.append((Entry(name, info.st_mode, 0), path))
            for child in path.iterdir():
                pending.append((child, workspace_path(join(name, child.name)), child.lstat()))
        elif stat.S_ISREG(info.st_mode):
            mode = stat.S_IFREG | (0o755 if info.st_mode & stat.S_IXUSR else 0o644)
            found.append((Entry(name, mode, info.st_size), path))
        elif stat.S_ISLNK(info.st_mode):
            message = "A link inside a folder is not followed; upload what it points to by name"
            raise OSError(errno.ELOOP, message, str(path))
        else:
            raise OSError(errno.EINVAL, "Not a regular file or a folder", str(path))
        if len(found) + len(pending) > most:
            fix = "Mount it instead" if most == MAX_DISK_FILES else "Raise limits.disk, or mount it"
            raise LimitExceeded(f"{source} holds more than {most:,} files. {fix}.")
    return found


async def chunks_of(file: IO[bytes]) -> AsyncIterator[bytes]:
    file.seek(0)
    while chunk := await in_thread(lambda: file.read(CHUNK)):
        yield chunk


async def chunks_at(path: Path) -> AsyncIterator[bytes]:
    with await in_thread(lambda: path.open("rb", buffering=0)) as file:
        async for chunk in chunks_of(file):
            yield chunk


def uploads(found: list[tuple[Entry, Path]]) -> Iterator[Upload]:
    """The files of a plan, each read when it is nearly due."""
    starts: dict[Path, bytes] = {}

    def read_starts(first: int) -> None:
        for entry, path in found[first : first + _BATCH]:
            if entry.is_file:
                with path.open("rb") as file:
                    starts[path] = file.read(_SMALL)

    async def chunks(index: int, path: Path) -> AsyncIterator[bytes]:
        if path not in starts:
            await in_thread(lambda: read_starts(index))
        if len(start := starts.pop(path)) < _SMALL:
            yield start
        else:
            async for chunk in chunks_at(path):
                yield chunk

    return ((entry, chunks(index, path)) for index, (entry, path) in enumerate(found))


class DownloadWriter:
    """Writes a download under one path. A file appears whole or not at all, never executable."""

    def __init__(self, root: Path) -> None:
        self._root = self._target = root
        self._partial: tuple[Path, BinaryIO] | None = None
        self._pending: list[tuple[str, int, int, bytes]] = []

    def folder(self, relative: str) -> Path:
        path = self._root
        path.mkdir(parents=True, exist_ok=True)
        for part in filter(None, relative.split("/")):
            path = inside(path, part)
            # The sandbox chooses the names, and could choose that of a link which is already here.
            if _is_link(path):
                raise PermissionError(errno.EACCES, "A download does not follow links", str(path))
            path.mkdir(exist_ok=True)
        return path

    async def add(self, relative: str, size: int, offset: int, data: bytes) -> None:
        """`write`, for the event loop. End with `flush`."""
        self._pending.append((relative, size, offset, data))
        if len(data) >= _SMALL or len(self._pending) >= _BATCH:
            await self.flush()

    async def flush(self) -> None:
        chunks, self._pending = self._pending, []

        def write() -> None:
            for chunk in chunks:
                self.write(*chunk)

        await in_thread(write)

    def write(self, relative: str, size: int, offset: int, data: bytes) -> None:
        """A chunk of the file at `relative`, or of the root itself if that is empty."""
        if offset == 0:
            self.discard()
            if relative:
                parent, _, name = relative.rpartition("/")
                self._target = inside(self.folder(parent), name)
            else:
                self._target = self._root
                self._root.parent.mkdir(parents=True, exist_ok=True)
            path = self._target.with_name(f".kernelpool-{secrets.token_hex(8)}")
            self._partial = (path, path.open("xb"))
        assert self._partial
        path, file = self._partial
        file.write(data)
        if offset + len(data) == size:
            file.close()
            path.replace(self._target)
            self._partial = None

    def discard(self) -> None:
        if self._partial:
            (path, file), self._partial = self._partial, None
            with contextlib.suppress(OSError):
                file.close()
            path.unlink(missing_ok=True)


def inside(folder: Path, name: str) -> Path:
    """`name` is one part of a path, which a cell may have chosen."""
    if sys.platform == "win32" and _NOT_ON_WINDOWS.search(name):
        message = "No file on Windows can have this name; rename it, or use files.read()"
        raise OSError(errno.EINVAL, message, name)
    return folder / name


def _is_link(path: Path) -> bool:
    try:
        info = path.lstat()
    except FileNotFoundError:
        return False
    return stat.S_ISLNK(info.st_mode) or getattr(info, "st_reparse_tag", 0) == _JUNCTION
