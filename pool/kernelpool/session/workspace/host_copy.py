"""A copy of a workspace's files, held on the host."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import accumulate

from ...kernel.transfer import Entry, SandboxEnded, Sink, Transfer
from ..temp_blob import Blob, HostError, Span

_PAGE = 4096
_MAX_FAILURES = 100

CopiedFiles = dict[str, tuple[Entry, Span]]


@dataclass
class CopyReport:
    """What a sandbox held, and what of it could be taken."""

    files: int = 0
    missed: list[str] = field(default_factory=list)
    unlisted: int = 0  # too many, or too deep, even to be named
    special: list[str] = field(default_factory=list)  # links, pipes and sockets
    host_error: HostError | None = None  # why some were missed

    @property
    def whole(self) -> bool:
        return not (self.missed or self.unlisted)


class WorkspaceCopy:
    def __init__(self, entries: CopiedFiles | None = None) -> None:
        self.entries = dict(entries or {})
        self._blob: Blob | None = None

    @property
    def count(self) -> int:
        return sum(entry.is_file for entry, _ in self.entries.values())

    async def update(self, transfer: Transfer, room: int, *, final: bool) -> CopyReport:
        """Match the workspace's folders and regular files. Raises only if it cannot list them.

        A file that cannot be taken keeps its earlier copy. Unless this is the `final` update,
        one whose stamp is unchanged is not read again.
        """
        entries, unlisted = await transfer.list("", deep=True, unlock=final)
        listed = {entry.path: entry for entry in entries if entry.path}
        self.entries = {
            path: held
            for path, held in self.entries.items()
            if path in listed and listed[path].is_file and held[0].is_file
        }
        renew = final or not self._blob or self._blob.size > 2 * room
        files = sorted((entry for entry in listed.values() if entry.is_file), key=lambda e: e.size)
        # Sparse files and hard links can add up to more than a workspace holds.
        pages = accumulate(math.ceil(file.size / _PAGE) for file in files)
        fitting = [f for f, n in zip(files, pages, strict=True) if n <= math.ceil(room / _PAGE)]
        unchanged = (path for path, (e, _) in self.entries.items() if e.stamp and e == listed[path])
        fresh, host_error = set(() if renew else unchanged), None
        if listed:
            blob = self._blob = Blob() if renew or not self._blob else self._blob
            self.entries |= {path: (e, blob.last(0)) for path, e in listed.items() if e.is_dir}
            written = blob.size

            async def add(entry: Entry, offset: int, data: bytes) -> None:
                nonlocal written
                try:
                    await blob.write(data)
                except HostError:
                    blob.truncate(written)
                    raise
                if offset + len(data) == entry.size:
                    self.entries[entry.path] = (entry, blob.last(entry.size))
                    fresh.add(entry.path)
                    written = blob.size

            try:
                await _fetch(transfer, [file for file in fitting if file.path not in fresh], add)
            except HostError as error:  # the rest are larger still
                host_error = error.with_traceback(None)
        missed = [file.path for file in files if file.path not in fresh]
        # A folder that cannot be entered looks empty. The final update has unlocked them.
        locked = [f"{p}/" for p, e in listed.items() if e.is_dir and ~e.mode & 0o500 and not final]
        special = [path for path, entry in listed.items() if not (entry.is_file or entry.is_dir)]
        return CopyReport(len(files) - len(missed), missed + locked, unlisted, special, host_error)

    async def restore(self, transfer: Transfer) -> None:
        await transfer.store((entry, span.stream()) for entry, span in list(self.entries.values()))


async def _fetch(transfer: Transfer, files: list[Entry], add: Sink) -> None:
    """As many as can be had, in order. One that is locked, or has just gone, costs no other."""
    for _ in range(_MAX_FAILURES):
        try:
            await transfer.fetch(files, add)
            return
        except HostError:
            raise
        except OSError as error:
            paths = [file.path for file in files]
            if isinstance(error, SandboxEnded | TimeoutError) or error.filename not in paths:
                return
            files = files[paths.index(error.filename) + 1 :]
