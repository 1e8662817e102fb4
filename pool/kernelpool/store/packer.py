"""Cuts a state into blobs, so that a change to it gives few new ones. It does no store I/O."""

from __future__ import annotations

import bisect
import functools
import itertools
import json
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, Protocol

from ..limits import KIB, MIB
from ..session.history import PastCell
from ..session.recovery.checkpoint import SavedState
from ..session.temp_blob import Span
from ..session.workspace.content import Content, CopiedFiles
from .content import Piece, StoredContent
from .manifest import Manifest, Ref

LARGEST_BLOB = 4 * MIB
USUAL_GROUP = 64 * KIB
USUAL_DISK_GROUP = 512 * KIB  # or gigabytes of small files would make a manifest of megabytes
_USUAL_RUN = 256  # files


class Blobs(Protocol):
    def put(self, data: bytes) -> Ref: ...

    def read(self, ref: Ref) -> bytes: ...

    def has(self, ref: Ref) -> bool: ...


class Grouping:
    """Says where the blobs of a series of items end. A large item is alone, and small ones share.

    The items' labels decide it, so one item's change moves no other group.
    """

    def __init__(self) -> None:
        self._size = 0

    def add(self, label: str, size: int, usual: int) -> tuple[bool, bool]:
        """Whether a blob ends before this item, and whether one ends after it."""
        before = size >= usual or self._size >= 4 * usual
        after = _hash(label) % usual < size
        self._size = 0 if after else size + (0 if before else self._size)
        return before, after


def ends_run(path: str) -> bool:
    """No blob goes on past such a file, so a save can pass over a whole run of unchanged ones."""
    return _hash(path) // MIB % _USUAL_RUN == 0


def _hash(label: str) -> int:
    return zlib.crc32(label.encode(errors="replace"))


class _Item(NamedTuple):
    label: str
    size: int
    identity: Hashable  # two items with the same one have the same bytes
    source: Span | Piece | PastCell | bytes

    def read(self, blob: Callable[[Ref], bytes]) -> bytes:
        source = self.source
        if isinstance(source, Span):
            return b"".join(source.chunks())
        if isinstance(source, Piece):
            return blob(source.blob.ref)[source.start : source.start + source.size]
        return source if isinstance(source, bytes) else _line(source)


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _slices(label: str, content: Content) -> Iterator[_Item]:
    if isinstance(content, StoredContent):
        yield from (_Item(label, piece.size, piece, piece) for piece in content.pieces)
        return
    assert isinstance(content, Span)
    for at in range(0, content.size, LARGEST_BLOB):
        part = Span(content.blob, content.start + at, min(LARGEST_BLOB, content.size - at))
        yield _Item(label, part.size, part, part)


def _groups(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    grouping, group = Grouping(), list[_Item]()
    for item in items:
        usual = USUAL_DISK_GROUP if isinstance(item.source, Piece) else USUAL_GROUP
        before, after = grouping.add(item.label, item.size, usual)
        if before and group:
            yield group
            group = []
        group.append(item)
        if after:
            yield group
            group = []
    if group:
        yield group


def _whole_blob(group: list[_Item]) -> Ref | None:
    """The blob in the store that is just these items, if there is one."""
    ref, end = None, 0
    for item in group:
        piece = item.source
        if not isinstance(piece, Piece) or piece.start != end or ref not in (None, piece.blob.ref):
            return None
        ref, end = piece.blob.ref, end + piece.size
    return ref if ref and ref.size == end else None


_Seen = dict[Hashable, Ref]


class _Run(NamedTuple):
    data: list[Ref]
    rows: list[Ref]
    seen: _Seen


class Packer:
    """Packs one key's successive states, and reads only what it has not seen."""

    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._seen: _Seen = {}
        self._files = CopiedFiles()
        self._ends: set[str] = set()
        self._runs: dict[tuple[str, str], _Run] = {}  # in order, by their first and last path

    def pack(self, key: str, lease: str, state: SavedState) -> Manifest:
        """The blobs of the last manifest that this gave must still be in the store."""
        if state.files is not self._files:
            self._pack_files(state.files)
        parts = state.variables.parts if state.variables else ()
        variables = (item for n, part in enumerate(parts) for item in _slices(str(n), part))
        history = (
            _Item(str(cell["number"]), cell["size"] + 200, (cell["number"], cell["started"]), cell)
            for cell in state.history
        )
        known, self._seen = self._seen, {}
        streams = {
            "variables": self._pack(variables, known, self._seen),
            "data": [ref for run in self._runs.values() for ref in run.data],
            "files": [ref for run in self._runs.values() for ref in run.rows],
            "history": self._pack(history, known, self._seen),
        }
        names = ("image", "notice", "lost", "born", "new", "contexts")
        about = {name: getattr(state, name) for name in names}
        return Manifest(key, lease, about | {"arguments": state.arguments.given()}, streams)

    def _pack_files(self, files: CopiedFiles) -> None:
        last, paths = self._files, sorted(files)
        changed = [path for path, held in files.items() if last.get(path) is not held]
        changed = sorted([*changed, *(last.keys() - files.keys())])
        self._ends.difference_update(changed)
        self._ends.update(p for p in changed if p in files and files[p][0].is_file and ends_run(p))
        cuts = sorted({0, len(paths), *(bisect.bisect(paths, end) for end in self._ends)})
        spans = {(paths[a], paths[b - 1]): (a, b) for a, b in itertools.pairwise(cuts)}
        kept = {
            (first, end): run
            for (first, end), run in self._runs.items()
            if (first, end) in spans
            and bisect.bisect_left(changed, first) == bisect.bisect(changed, end)
        }
        dropped = (run for name, run in self._runs.items() if name not in kept)
        known = {identity: ref for run in dropped for identity, ref in run.seen.items()}

        def pack_run(start: int, end: int) -> _Run:
            held, seen = [files[path] for path in paths[start:end]], _Seen()
            data = (item for entry, content in held for item in _slices(entry.path, content))
            lines = (
                (e.path, _line([e.path, e.mode, content.size, e.mtime])) for e, content in held
            )
            rows = (_Item(path, len(row), row, row) for path, row in lines)
            return _Run(self._pack(data, known, seen), self._pack(rows, known, seen), seen)

        self._runs = {name: kept.get(name) or pack_run(*span) for name, span in spans.items()}
        self._files = files

    def _pack(self, items: Iterable[_Item], known: _Seen, seen: _Seen) -> list[Ref]:
        refs, read = [], functools.lru_cache(4)(self._blobs.read)
        for group in _groups(items):
            if not ((ref := _whole_blob(group)) and self._blobs.has(ref)):
                identity = tuple(item.identity for item in group)
                ref = known.get(identity) or self._blobs.put(
                    b"".join(item.read(read) for item in group)
                )
                seen[identity] = ref
            refs.append(ref)
        return refs
