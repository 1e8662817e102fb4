"""The bytes of a copied file, wherever they are held."""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection
from functools import cached_property
from typing import NamedTuple, Protocol

from ...errors import BackendError
from ...kernel.transfer import Entry, Transfer
from ...kernel_image.guest.frames import CHUNK
from ..temp_blob import Blob, HostError, Span

NOTHING = Span(Blob(), 0, 0)  # a folder's content
_READ_AHEAD = 16 * CHUNK


class Content(Protocol):
    @property
    def size(self) -> int: ...

    def stream(self) -> AsyncIterator[bytes]:
        """In chunks of at most CHUNK."""


class CopiedFiles(dict[str, tuple[Entry, Content]]):
    """By path. Once it has been handed on it never changes, so states can share one."""

    @cached_property
    def size(self) -> int:
        return sum(content.size for _, content in self.values())

    @cached_property
    def count(self) -> int:
        return sum(entry.is_file for entry, _ in self.values())

    def follow(self, earlier: CopiedFiles, paths: Collection[str]) -> None:
        """It differs from `earlier` only at these paths, so its totals need no pass over all."""
        old, new = (CopiedFiles({p: of[p] for p in paths if p in of}) for of in (earlier, self))
        self.size = earlier.size - old.size + new.size
        self.count = earlier.count - old.count + new.count


class ContentWriter(Protocol):
    """Takes the files of one update of a copy."""

    done: dict[str, tuple[Entry, Content]]  # those that it holds whole

    def holds(self, content: Content) -> bool:
        """Whether an earlier copy is where this writer would put it."""

    async def plan(self, files: list[Entry], total: int) -> list[Entry]:
        """The order to fetch them in. `total` is the size of all files, unchanged ones too."""

    async def add(self, entry: Entry, offset: int, data: bytes) -> None:
        """A Sink. A file may be given up before its end."""

    async def finish(self) -> None: ...


class TempWriter:
    """Into a nameless file in the host's temporary folder."""

    def __init__(self, blob: Blob, keeps_earlier: bool) -> None:
        self.done: dict[str, tuple[Entry, Content]] = {}
        self._blob, self._written = blob, blob.size
        self._keeps_earlier = keeps_earlier

    def holds(self, content: Content) -> bool:
        return self._keeps_earlier

    async def plan(self, files: list[Entry], total: int) -> list[Entry]:
        return sorted(files, key=lambda file: file.size)  # if room runs out, the most are kept

    async def add(self, entry: Entry, offset: int, data: bytes) -> None:
        try:
            await self._blob.write(data)
        except HostError:
            self._blob.truncate(self._written)
            raise
        if offset + len(data) == entry.size:
            self.done[entry.path] = (entry, self._blob.last(entry.size))
            self._written = self._blob.size

    async def finish(self) -> None:
        self._blob.truncate(self._written)


class InSandbox(NamedTuple):
    """A file that is read only as a fork's sandbox takes it, so the host holds no copy."""

    source: Transfer
    entry: Entry

    @property
    def size(self) -> int:
        return self.entry.size

    async def stream(self) -> AsyncIterator[bytes]:
        chunks: list[bytes] = []

        async def collect(file: Entry, offset: int, data: bytes) -> None:
            chunks.append(data)

        for start in range(0, self.size, _READ_AHEAD):
            part = self.entry._replace(size=min(self.size, start + _READ_AHEAD))
            try:
                await self.source.fetch([part], collect, start)
            except OSError as error:  # which would be taken for a failure of the new sandbox
                raise BackendError(
                    f"The session was not forked, as a file could not be copied: {error}. "
                    "Stop what is changing its files, and fork again."
                ) from error
            while chunks:
                yield chunks.pop(0)
