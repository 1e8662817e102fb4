"""session.files over HTTP. Only the transfer differs, so every rule of the local one holds."""

from __future__ import annotations

import errno
import stat
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx

from ..kernel.paths import is_relative_path
from ..kernel.transfer import Entry, FileTransfer, Sink, Upload
from ..limits import Limits, max_files
from ..wire import to_segment

T = TypeVar("T")

_MODES = {"file": stat.S_IFREG, "folder": stat.S_IFDIR}


@dataclass
class RemoteWorkspace:
    """It is its own FileTransfer. `open` and `ask` make requests under the session's route."""

    open: Callable[..., AbstractAsyncContextManager[httpx.Response]]
    ask: Callable[..., Awaitable[Any]]
    limits: Limits

    async def transfer(self, work: Callable[[FileTransfer], Awaitable[T]]) -> T:
        return await work(self)

    async def read(self, name: str) -> bytes:
        async with self.open("GET", _route(name)) as reply:
            return await reply.aread()

    async def list(self, path: str, deep: bool) -> tuple[list[Entry], int]:
        query = f"path={to_segment(path or '.')}&recursive={deep}"
        listing = await self.ask("GET", f"/files?{query}")
        try:
            entries = [_entry(row, path) for row in listing["files"][: max_files(self.limits)]]
            is_own = len(entries) == 1 and entries[0].path == ""
            if is_own or all(is_relative_path(entry.path) for entry in entries):
                return entries, int(listing["skipped"]) + len(listing["files"]) - len(entries)
        except (LookupError, TypeError, ValueError):
            pass
        raise OSError(errno.EPROTO, "The service listed a file that cannot be in this folder", path)

    async def fetch(self, files: Iterable[Entry], sink: Sink) -> None:
        for file in files:
            offset = 0
            async with self.open("GET", _route(file.path)) as reply:
                async for chunk in reply.aiter_raw():
                    # No more than was listed and counted, even of a file that has grown.
                    room = file.size - offset
                    if chunk and room:
                        await sink(file, offset, chunk[:room])
                    offset += len(chunk)
                    if offset > file.size:
                        break
            if offset < file.size:
                raise OSError(errno.EAGAIN, "The file shrank while it was read", file.path)
            if not file.size:
                await sink(file, 0, b"")

    async def store(self, entries: Iterable[Upload]) -> None:
        for entry, chunks in entries:
            query = f"folder={entry.is_dir}&executable={bool(entry.mode & stat.S_IXUSR)}"
            content = b"" if entry.is_dir else chunks
            await self.ask("PUT", f"{_route(entry.path)}?{query}", content=content)

    async def remove(self, path: str) -> None:
        await self.ask("DELETE", _route(path))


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
