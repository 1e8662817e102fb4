"""session.files: the workspace, from the host."""

from __future__ import annotations

import errno
import io
import os
import stat
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeVar

from ..config import HostPath, Settings
from ..errors import LimitExceeded
from ..kernel.paths import join, workspace_path
from ..kernel.transfer import Entry, SandboxEnded, Transfer
from ..kernel_image.guest.frames import CHUNK
from ..limits import MAX_FILES, format_size
from ..records import FileInfo
from . import local
from .seat import Seat

T = TypeVar("T")
_FileInfos = list[FileInfo]  # `list` means the method inside the class


class AsyncFiles:
    """Paths are relative to /workspace. These calls do not wait for a running cell."""

    def __init__(
        self, seat: Seat, settings: Settings, in_use: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._seat = seat
        self._settings = settings
        self._in_use = in_use

    async def _transfer(self, work: Callable[[Transfer], Awaitable[T]]) -> T:
        with self._in_use():
            try:
                return await work(Transfer(await self._seat.live(), self._settings.control_timeout))
            except SandboxEnded:
                return await work(Transfer(await self._seat.live(), self._settings.control_timeout))

    def _check_size(self, what: object, size: int) -> None:
        # On the way out too: a sparse file can claim any size.
        if size > (room := self._settings.limits.workspace):
            raise LimitExceeded(
                f"{what} is {format_size(size)}, and the workspace holds {format_size(room)}. "
                "Raise limits.workspace; a mount is the way in for large data."
            )

    async def write(self, path: HostPath, data: bytes | str) -> None:
        """Create or replace a file, and the folders above it. Text is written as UTF-8."""
        if not isinstance(data, str | bytes | bytearray | memoryview):
            raise TypeError(f"data must be bytes or text, not {type(data).__name__}.")
        content = data.encode() if isinstance(data, str) else bytes(data)
        entry = Entry(workspace_path(path), stat.S_IFREG | 0o644, len(content))
        self._check_size(path, entry.size)

        async def work(transfer: Transfer) -> None:
            chunks = (content[at : at + CHUNK] for at in range(0, len(content), CHUNK))
            await transfer.store([(entry, chunks)])

        await self._transfer(work)

    async def read(self, path: HostPath) -> bytes:
        name = workspace_path(path)

        async def work(transfer: Transfer) -> bytes:
            entries, _ = await transfer.list(name, deep=False)
            if not _is_one_file(entries):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name or ".")
            self._check_size(name, entries[0].size)
            content = io.BytesIO()
            await transfer.fetch([entries[0]._replace(path=name)], lambda *c: content.write(c[2]))
            return content.getvalue()

        return await self._transfer(work)

    async def upload(self, source: HostPath, path: HostPath | None = None) -> None:
        """Copy a file or a folder from the host, to `path` or under its own name."""
        origin = Path(source).expanduser()
        name = Path(os.path.abspath(origin)).name
        target = workspace_path(name if path is None else path)
        if path is not None and origin.is_file() and (not target or str(path).endswith("/")):
            target = workspace_path(join(target, name))
        found = local.survey(origin, target)
        self._check_size(source, sum(entry.size for entry, _ in found))
        await self._transfer(lambda t: t.store((e, local.chunks_of(at)) for e, at in found))

    async def download(self, path: HostPath, destination: HostPath | None = None) -> Path:
        """Copy a file or a folder to the host, and return where it is. Links are left out.

        A folder's contents go into `destination`. So does a file, if that is an existing folder,
        and a folder that is named like a file, such as `data.parquet`.
        """
        name = workspace_path(path)
        if destination is None and not name:
            raise ValueError("Give a destination folder to download the whole workspace into.")
        base = name.rpartition("/")[2]
        place = Path(base) if destination is None else Path(destination).expanduser()

        async def work(transfer: Transfer) -> Path:
            entries, skipped = await transfer.list(name, deep=True)
            if skipped:
                raise LimitExceeded(f"{path} has over {MAX_FILES:,} files, or too long a path.")
            is_one = _is_one_file(entries)
            into = destination is not None and (place.is_dir() or str(destination).endswith("/"))
            # A cell can make "report.csv" a folder, and so choose which files there are replaced.
            root = place / base if into and (is_one or "." in base) else place
            files = {join(name, e.path): e for e in entries if is_one or e.is_file}
            self._check_size(path, sum(file.size for file in files.values()))
            landing = local.Landing(root)

            def sink(file: Entry, offset: int, data: bytes) -> None:
                landing.write(files[file.path].path, file.size, offset, data)

            try:
                for folder in [] if is_one else ["", *(e.path for e in entries if e.is_dir)]:
                    landing.folder(folder)
                await transfer.fetch((e._replace(path=at) for at, e in files.items()), sink)
            finally:
                landing.discard()
            return root

        return await self._transfer(work)

    async def list(self, path: HostPath = ".", *, recursive: bool = True) -> _FileInfos:
        """The files under a folder, by path. With `recursive=False`: its own files and folders."""
        name = workspace_path(path)
        entries, _ = await self._transfer(lambda transfer: transfer.list(name, deep=recursive))
        return [
            FileInfo(join(name, entry.path), 0 if entry.is_dir else entry.size, entry.is_dir)
            for entry in sorted(entries)
            if entry.is_file or (entry.is_dir and not recursive)
        ]

    async def remove(self, path: HostPath) -> None:
        """Remove a file, or a folder with all that it holds."""
        if not (name := workspace_path(path)):
            message = "The workspace itself cannot be removed; session.reset() empties it"
            raise PermissionError(errno.EACCES, message, os.fspath(path))
        await self._transfer(lambda transfer: transfer.remove(name))


def _is_one_file(entries: list[Entry]) -> bool:
    return len(entries) == 1 and not entries[0].path
