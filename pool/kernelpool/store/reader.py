"""The files and the history of a sleeping session, read from the store with no sandbox."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable

from ..kernel.transfer import Entry, SandboxEnded, Sink, Upload
from ..session.recovery.checkpoint import SavedState
from .content import StoredContent


class StoredSession:
    """A FileTransfer. What needs a sandbox raises SandboxEnded, and is then tried again in one."""

    def __init__(self, state: SavedState) -> None:
        self.state = state

    async def list(self, path: str, deep: bool) -> tuple[list[Entry], int]:
        files = self.state.files
        if path and path not in files:
            in_a_file = any(path.startswith(f"{e.path}/") and e.is_file for e, _ in files.values())
            code = errno.ENOTDIR if in_a_file else errno.ENOENT
            raise OSError(code, os.strerror(code), path)
        if path and files[path][0].is_file:
            return [files[path][0]._replace(path="")], 0
        prefix = f"{path}/" if path else ""
        inside = (e for e, _ in files.values() if e.path.startswith(prefix))
        entries = (entry._replace(path=entry.path[len(prefix) :]) for entry in inside)
        return [entry for entry in entries if deep or "/" not in entry.path], 0

    async def fetch(self, files: Iterable[Entry], sink: Sink, start: int = 0) -> None:
        for file in files:
            content, offset = self.state.files[file.path][1], start
            assert isinstance(content, StoredContent)
            if not file.size:
                await sink(file, 0, b"")
            async for chunk in content.stream(start, file.size):
                await sink(file, offset, chunk)
                offset += len(chunk)

    async def store(self, entries: Iterable[Upload]) -> None:
        raise SandboxEnded

    async def remove(self, path: str) -> None:
        raise SandboxEnded
