"""The files and the history of a sleeping session, read from the store with no sandbox."""

from __future__ import annotations

import bisect
import errno
import os
from collections.abc import Awaitable, Callable, Iterable
from itertools import accumulate

from ..kernel.transfer import Entry, SandboxEnded, Sink, Upload
from ..session.recovery.checkpoint import SavedState
from .manifest import Manifest, Ref


class StoredSession:
    """A FileTransfer. What needs a sandbox raises SandboxEnded, and is then tried again in one."""

    def __init__(
        self, state: SavedState, manifest: Manifest, read: Callable[[Ref], Awaitable[bytes]]
    ) -> None:
        self.state = state
        self._read = read
        # The spans of the files count from the start of the variables.
        self._refs = manifest.streams["variables"] + manifest.streams["data"]
        self._ends = list(accumulate(ref.size for ref in self._refs))
        self._cached: tuple[int, bytes] = (-1, b"")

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

    async def fetch(self, files: Iterable[Entry], sink: Sink) -> None:
        for file in files:
            start, offset = self.state.files[file.path][1].start, 0
            if not file.size:
                await sink(file, 0, b"")
            while offset < file.size:
                index = bisect.bisect_right(self._ends, start + offset)
                at = start + offset - (self._ends[index] - self._refs[index].size)
                chunk = (await self._blob(index))[at : at + file.size - offset]
                await sink(file, offset, chunk)
                offset += len(chunk)

    async def _blob(self, index: int) -> bytes:
        if self._cached[0] != index:
            try:
                self._cached = (index, await self._read(self._refs[index]))
            except ValueError:  # it woke and was saved again, or else waking will name the damage
                raise SandboxEnded from None
        return self._cached[1]

    async def store(self, entries: Iterable[Upload]) -> None:
        raise SandboxEnded

    async def remove(self, path: str) -> None:
        raise SandboxEnded
