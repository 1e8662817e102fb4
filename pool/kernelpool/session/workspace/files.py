"""session.files: the workspace, from the host."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import IO, Protocol, TypeVar

from ...config import HostPath
from ...errors import LimitExceeded
from ...kernel.paths import join, workspace_path
from ...kernel.transfer import Entry, FileTransfer
from ...kernel_image.guest.frames import CHUNK
from ...limits import MORE_ROOM, Limits, format_size, max_files
from ...records import FileInfo
from ...tasks import in_thread
from . import upload_download

T = TypeVar("T")
_FileInfos = list[FileInfo]  # `list` means the method inside the class


class Workspace(Protocol):
    """A session's files, whether the session is in this process or in a service."""

    @property
    def limits(self) -> Limits: ...

    async def transfer(self, work: Callable[[FileTransfer], Awaitable[T]]) -> T:
        """Run `work`, and once more if the sandbox ends under it."""

    async def read(self, name: str) -> bytes: ...


def check_size(workspace: Workspace, what: object, size: int) -> None:
    # On the way out too: a sparse file can claim any size.
    if size > (room := workspace.limits.workspace):
        raise LimitExceeded(
            f"{what} is {format_size(size)}, and the workspace holds {format_size(room)}. "
            f"Raise {MORE_ROOM}."
        )


async def entry_of(transfer: FileTransfer, name: str) -> Entry:
    entries, _ = await transfer.list(name, deep=False)
    if not _is_one_file(entries):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name or ".")
    return entries[0]._replace(path=name)


async def read_into(
    sink: IO[bytes], workspace: Workspace, path: str, most: int | None = None
) -> int:
    """Copy a file, or its first `most` bytes, and return its whole size."""
    name = workspace_path(path)

    async def work(transfer: FileTransfer) -> int:
        file = await entry_of(transfer, name)
        wanted = file._replace(size=min(file.size, most or file.size))
        check_size(workspace, name, wanted.size)
        sink.truncate(sink.seek(0))  # this may be a second try, with the next sandbox
        await transfer.fetch([wanted], lambda *chunk: in_thread(lambda: sink.write(chunk[2])))
        return file.size

    return await workspace.transfer(work)


class AsyncFiles:
    """A session's `/workspace`, as `session.files`. Paths are relative to that folder.

    A file appears whole or not at all, and no call waits for a running cell. Failures raise the
    built-in subclasses of `OSError`, or `LimitExceeded` for more than the workspace can hold.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    async def write(self, path: HostPath, data: bytes | str) -> None:
        """Create or replace a file, and the folders above it. Text is written as UTF-8."""
        if not isinstance(data, str | bytes | bytearray | memoryview):
            raise TypeError(f"data must be bytes or text, not {type(data).__name__}.")
        content = data.encode() if isinstance(data, str) else bytes(data)
        entry = Entry(workspace_path(path), stat.S_IFREG | 0o644, len(content))
        check_size(self._workspace, path, entry.size)

        async def chunks() -> AsyncIterator[bytes]:
            for at in range(0, len(content), CHUNK):
                yield content[at : at + CHUNK]

        await self._workspace.transfer(lambda transfer: transfer.store([(entry, chunks())]))

    async def read(self, path: HostPath) -> bytes:
        """Return a file's bytes. A missing file raises `FileNotFoundError`."""
        return await self._workspace.read(workspace_path(path))

    async def upload(self, source: HostPath, path: HostPath | None = None) -> None:
        """Stream a file or a folder from the host, to `path` or under its own name.

        A link inside a folder is refused.
        """
        origin = Path(source).expanduser()
        name = Path(os.path.abspath(origin)).name
        target = workspace_path(name if path is None else path)
        if path is not None and origin.is_file() and (not target or str(path).endswith("/")):
            target = workspace_path(join(target, name))
        most = max_files(self._workspace.limits)
        found = await in_thread(lambda: upload_download.plan_upload(origin, target, most))
        check_size(self._workspace, source, sum(entry.size for entry, _ in found))
        await self._workspace.transfer(
            lambda transfer: transfer.store(upload_download.uploads(found))
        )

    async def download(self, path: HostPath, destination: HostPath | None = None) -> Path:
        """Stream a file or a folder to the host, and return where it is.

        If `destination` is an existing folder, a file keeps its name there, and so does a folder
        that is named like a file, such as `data.parquet`. Any other folder's contents go straight
        into `destination`, where they replace files of the same name. Cells chose those names, so
        give them a folder of their own. Links are left out, and nothing arrives executable.
        """
        name = workspace_path(path)
        if destination is None and not name:
            raise ValueError("Give a destination folder to download the whole workspace into.")
        base = name.rpartition("/")[2]
        target = Path("" if destination is None else destination).expanduser()

        async def work(transfer: FileTransfer) -> Path:
            entries, skipped = await transfer.list(name, deep=True)
            if skipped:
                raise LimitExceeded(f"{path} has too many files, or too long a path.")
            is_one = _is_one_file(entries)
            into = target.is_dir() or str(destination).endswith(("/", os.sep))
            # A cell can make "report.csv" a folder, and so choose which files there are replaced.
            keeps_name = destination is None or (into and (is_one or "." in base))
            root = upload_download.inside(target, base) if keeps_name else target
            files = {join(name, e.path): e for e in entries if is_one or e.is_file}
            check_size(self._workspace, path, sum(file.size for file in files.values()))
            writer = upload_download.DownloadWriter(root)

            folders = [] if is_one else ["", *(e.path for e in entries if e.is_dir)]

            async def sink(file: Entry, offset: int, data: bytes) -> None:
                await writer.add(files[file.path].path, file.size, offset, data)

            try:
                await in_thread(lambda: [writer.folder(folder) for folder in folders])
                await transfer.fetch((e._replace(path=at) for at, e in files.items()), sink)
                await writer.flush()
            finally:
                writer.discard()
            return root

        return await self._workspace.transfer(work)

    async def list(self, path: HostPath = ".", *, recursive: bool = True) -> _FileInfos:
        """List the files under a folder. With `recursive=False`, its own files and folders."""
        name = workspace_path(path)
        entries, _ = await self._workspace.transfer(
            lambda transfer: transfer.list(name, deep=recursive)
        )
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
        await self._workspace.transfer(lambda transfer: transfer.remove(name))


def _is_one_file(entries: list[Entry]) -> bool:
    return len(entries) == 1 and not entries[0].path
