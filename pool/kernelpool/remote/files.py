"""session.files over HTTP. Only the transfer differs, so every rule of the local one holds."""

from __future__ import annotations

import errno
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from ..config import HostPath, Settings
from ..kernel.paths import is_relative_path, workspace_path
from ..kernel.transfer import Entry, Transfer
from ..limits import MAX_FILES, Limits
from ..session.files import AsyncFiles
from ..wire import to_segment

if TYPE_CHECKING:
    from .session import AsyncRemoteSession

T = TypeVar("T")

_MODES = {"file": stat.S_IFREG, "folder": stat.S_IFDIR}


class RemoteFiles(AsyncFiles):
    def __init__(self, session: AsyncRemoteSession, limits: Limits) -> None:
        self._session = session
        self._settings = Settings(limits=limits)

    async def _transfer(self, work: Callable[[Transfer], Awaitable[T]]) -> T:
        self._session._check_open()
        return await work(_HttpTransfer(self._session))

    async def read(self, path: HostPath) -> bytes:
        async with self._session._open("GET", _route(workspace_path(path))) as reply:
            return await reply.aread()


class _HttpTransfer(Transfer):
    def __init__(self, session: AsyncRemoteSession) -> None:
        self._session = session

    async def list(self, path: str, deep: bool, unlock: bool = False) -> tuple[list[Entry], int]:
        query = f"path={to_segment(path or '.')}&recursive={deep}"
        listing = await self._session._ask("GET", f"/files?{query}")
        try:
            entries = [_entry(row, path) for row in listing["files"][:MAX_FILES]]
            is_own = len(entries) == 1 and entries[0].path == ""
            if is_own or all(is_relative_path(entry.path) for entry in entries):
                return entries, int(listing["skipped"]) + len(listing["files"]) - len(entries)
        except (LookupError, TypeError, ValueError):
            pass
        raise OSError(errno.EPROTO, "The service listed a file that cannot be in this folder", path)

    async def fetch(
        self, files: Iterable[Entry], sink: Callable[[Entry, int, bytes], object]
    ) -> None:
        for file in files:
            offset = 0
            async with self._session._open("GET", _route(file.path)) as reply:
                async for chunk in reply.aiter_raw():
                    # No more than was listed and counted, even of a file that has grown.
                    room = file.size - offset
                    if chunk and room:
                        sink(file, offset, chunk[:room])
                    offset += len(chunk)
                    if offset > file.size:
                        break
            if offset < file.size:
                raise OSError(errno.EAGAIN, "The file shrank while it was read", file.path)
            if not file.size:
                sink(file, 0, b"")

    async def store(self, entries: Iterable[tuple[Entry, Iterator[bytes]]]) -> None:
        for entry, chunks in entries:
            query = f"folder={entry.is_dir}&executable={bool(entry.mode & stat.S_IXUSR)}"
            content = b"" if entry.is_dir else body_of(chunks)
            await self._session._ask("PUT", f"{_route(entry.path)}?{query}", content=content)

    async def remove(self, path: str) -> None:
        await self._session._ask("DELETE", _route(path))


def _route(path: str) -> str:
    return f"/files/{to_segment(path or '.')}"


def _entry(row: dict[str, Any], folder: str) -> Entry:
    """The names come from a sandbox by way of another machine, and will become paths here."""
    path, size, prefix = row["path"], row["size"], f"{folder}/" if folder else ""
    if not (isinstance(path, str) and f"{path}/".startswith(prefix)):
        raise ValueError
    if type(size) is not int or size < 0:
        raise ValueError
    return Entry(path[len(prefix) :], _MODES.get(row["type"], 0), size)


async def body_of(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk
