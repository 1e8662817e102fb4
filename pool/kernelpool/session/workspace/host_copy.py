"""A copy of a workspace's files, held on the host or in the store."""

from __future__ import annotations

import asyncio
import math
import stat
from dataclasses import dataclass, field
from itertools import accumulate, count

from ...kernel.transfer import Entry, SandboxEnded, Sink, Transfer
from ...limits import MAX_DISK_FILES
from ..temp_blob import Blob, HostError
from .content import NOTHING, ContentWriter, CopiedFiles, InSandbox, TempWriter

_PAGE = 4096
_MAX_FAILURES = 100
_MAX_UNSURE = 1000

_marks = count(1)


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
        self.entries = entries or CopiedFiles()
        self._blob: Blob | None = None
        self._updating = asyncio.Lock()
        self._mark = 0  # names the last update to the sandbox, if that left nothing out
        self._unsure: list[str] = []  # files that were too new to have a stamp
        self._special: set[str] = set()

    @property
    def count(self) -> int:
        return self.entries.count

    async def update(
        self,
        transfer: Transfer,
        room: int,
        *,
        final: bool,
        exact: bool = False,
        writer: ContentWriter | None = None,
    ) -> CopyReport:
        """Match the workspace's folders and regular files, at a cost that follows what changed.

        It raises only if it cannot list them, the `writer` fails, or the sandbox ends. A file that
        cannot be taken keeps its earlier copy. An `exact` update also finds what was written
        through a memory map. The `final` one also finds what a cell has locked, and takes what it
        can of a sandbox that ends meanwhile.
        """
        async with self._updating:
            exact |= final
            since, self._mark = self._mark, 0
            if not writer:
                # In a tmpfs, a write through a memory map may leave no sign at all.
                blob = None if exact or not self._blob or self._blob.size > 2 * room else self._blob
                self._blob, since = blob or Blob(), since if blob else 0
                writer = TempWriter(self._blob, keeps_earlier=bool(blob))
            mark = 0 if exact else next(_marks)
            changes = await transfer.changes(since, mark, self._unsure) if mark else None
            if changes is not None and self._is_plain(changes, room):
                report = await self._apply(transfer, changes, room, writer, exact, final)
            else:
                listed, unlisted = await transfer.list("", deep=True, unlock=final)
                listed = [entry for entry in listed if entry.path]
                gone = {*self.entries, *self._special}.difference(e.path for e in listed)
                changes = [*(Entry(path, 0, 0) for path in gone), *listed]
                report = await self._apply(transfer, changes, room, writer, exact, final)
                report.unlisted = unlisted
                # A folder that cannot be entered looks empty. The final update has unlocked them.
                report.missed += (f"{e.path}/" for e in listed if _is_locked(e) and not final)
            if report.whole and len(self._unsure) <= _MAX_UNSURE:
                self._mark = mark
            else:
                self._unsure = []
            return report

    def _is_plain(self, changes: list[Entry], room: int) -> bool:
        """Whether they can be applied with no look at the other files."""
        if not changes:
            return True
        paths = {entry.path for entry in changes}
        emptied = tuple(
            f"{entry.path}/"
            for entry in changes
            if not entry.is_dir and (held := self.entries.get(entry.path)) and held[0].is_dir
        )
        if emptied and any(p.startswith(emptied) for p in self.entries.keys() - paths):
            return False
        number = len(self.entries) + len(changes)
        size = self.entries.size + sum(entry.size for entry in changes if entry.is_file)
        size -= sum(self.entries[path][1].size for path in paths if path in self.entries)
        fits = number <= MAX_DISK_FILES and size + _PAGE * number <= room
        return fits and not any(map(_is_locked, changes))

    async def _apply(
        self,
        transfer: Transfer,
        rows: list[Entry],
        room: int,
        writer: ContentWriter,
        exact: bool,
        final: bool,
    ) -> CopyReport:
        entries = CopiedFiles(self.entries) if rows else self.entries
        files, wanted, total = [], [], self.entries.size
        removes_file = False
        for entry in rows:
            self._special.discard(entry.path)
            held = entries.get(entry.path)
            total += entry.size * entry.is_file - (held[1].size if held else 0)
            if entry.is_file:
                files.append(entry)
            if held and not (entry.is_file and held[0].is_file):
                removes_file |= entries.pop(entry.path)[0].is_file
            if entry.is_dir:
                entries[entry.path] = held if held and held[0] == entry else (entry, NOTHING)
            elif not entry.is_file:
                self._special.update([entry.path] if entry.mode else ())
            elif not (held and _is_same(held[0], entry, exact) and writer.holds(held[1])):
                wanted.append(entry)
        # Sparse files and hard links can add up to more than a workspace holds.
        files.sort(key=lambda file: file.size)
        pages = accumulate(math.ceil(file.size / _PAGE) for file in files)
        over = {
            f.path: f.size for f, n in zip(files, pages, strict=True) if n * _PAGE >= room + _PAGE
        }
        fitting, host_error = [file for file in wanted if file.path not in over], None

        def commit() -> None:
            entries.update(writer.done)
            entries.follow(self.entries, {entry.path for entry in rows})
            self.entries = entries

        try:
            if fitting:
                ordered = await writer.plan(fitting, total - sum(over.values()))
                await _fetch(transfer, ordered, writer.add, final)
                await writer.finish()
        except HostError as error:  # the rest are larger still
            host_error = error.with_traceback(None)
        except BaseException:
            if not removes_file:  # else one that was renamed could be gone under both names
                commit()
            raise
        commit()
        self._unsure = [file.path for file in files if not file.stamp]
        missed = sorted((f for f in wanted if f.path not in writer.done), key=lambda f: f.size)
        kept = entries.count - sum(file.path in entries for file in missed)
        return CopyReport(kept, [f.path for f in missed], 0, sorted(self._special), host_error)

    async def restore(self, transfer: Transfer) -> None:
        """Into a sandbox that has run no cell."""
        self._mark, entries = 0, self.entries
        await transfer.store((entry, content.stream()) for entry, content in entries.values())
        if entries and transfer.kernel.limits.disk:
            # With their new stamps, the next update does not read them all back.
            self.entries = stamped = CopiedFiles(entries)
            for now in (await transfer.list("", deep=True))[0]:
                then, content = entries.get(now.path, (None, NOTHING))
                if then and now.is_file and (now.size, now.mtime) == (then.size, then.mtime):
                    stamped[now.path] = (now, content)


async def in_place(transfer: Transfer, room: int) -> tuple[CopiedFiles, CopyReport]:
    """The files as a copy would have them, but left in the sandbox until they are restored."""
    listed, unlisted = await transfer.list("", deep=True)
    entries, report = CopiedFiles(), CopyReport(unlisted=unlisted)
    for entry in sorted(listed, key=lambda entry: entry.size * entry.is_file):
        if entry.is_dir:
            entries[entry.path] = (entry, NOTHING)
            report.missed += [f"{entry.path}/"] * _is_locked(entry)
        elif not entry.is_file:
            report.special.append(entry.path)
        elif entry.mode & stat.S_IRUSR and (room := room - entry.size) >= 0:
            entries[entry.path] = (entry, InSandbox(transfer, entry))
            report.files += 1
        else:
            report.missed.append(entry.path)
    return entries, report


def _is_same(copied: Entry, entry: Entry, exact: bool) -> bool:
    is_mapped = entry.stamp % 2 == 1
    return bool(entry.stamp) and copied == entry and not (exact and is_mapped)


def _is_locked(entry: Entry) -> bool:
    return entry.is_dir and bool(~entry.mode & 0o500)


async def _fetch(transfer: Transfer, files: list[Entry], add: Sink, final: bool) -> None:
    """As many as can be had, in order. One that is locked, or has just gone, costs no other."""
    for _ in range(_MAX_FAILURES):
        try:
            await transfer.fetch(files, add)
            return
        except HostError:
            raise
        except OSError as error:
            if isinstance(error, SandboxEnded) and not final:
                raise
            paths = [file.path for file in files]
            if isinstance(error, SandboxEnded | TimeoutError) or error.filename not in paths:
                return
            files = files[paths.index(error.filename) + 1 :]
