"""A state as a small manifest and blobs that are named by their content. It does no store I/O."""

from __future__ import annotations

import hashlib
import json
import re
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..arguments import LeaseArguments
from ..limits import KIB, MIB
from ..session.history import PastCell
from ..session.recovery import checkpoint
from ..session.recovery.checkpoint import SavedState
from ..session.recovery.variables import SavedVariables
from ..session.temp_blob import Blob, Span

VERSION = 2
STREAMS = ("variables", "data", "files", "history")

_USUAL_GROUP = 64 * KIB
_LARGEST_GROUP = 256 * KIB
_LARGEST_BLOB = 4 * MIB
_FILE = re.compile(rb"kernelpool store (\d{1,9})\n(?:(.*)\n([0-9a-f]{64})\n)?", re.S)


class Ref(NamedTuple):
    name: str  # the SHA-256 of the blob
    size: int


class Damaged(ValueError):
    """Its message follows the name of a file."""


@dataclass(frozen=True)
class Manifest:
    key: str
    lease: str
    about: dict[str, Any]  # the small fields of the state
    streams: dict[str, list[Ref]]

    @property
    def blobs(self) -> dict[str, int]:
        return dict(ref for refs in self.streams.values() for ref in refs)

    @property
    def arguments(self) -> LeaseArguments:
        return LeaseArguments(**self.about.get("arguments", {}))

    def encode(self) -> bytes:
        body = json.dumps(vars(self)).encode()
        return b"kernelpool store %d\n%b\n%b\n" % (VERSION, body, _digest(body).encode())

    @classmethod
    def decode(cls, data: bytes) -> Manifest:
        match = _FILE.match(data)
        if match and int(match[1]) > VERSION:
            raise Damaged(
                f"is of store format {int(match[1])}, and this kernelpool reads up to format "
                f"{VERSION}. Upgrade kernelpool to a newer version."
            )
        if not (match and match[2] and _digest(match[2]) == match[3].decode()):
            raise Damaged("is corrupt: its checksum does not match.")
        try:
            fields = json.loads(match[2])
            streams = {name: [_ref(*row) for row in fields["streams"][name]] for name in STREAMS}
            return cls(str(fields["key"]), str(fields["lease"]), dict(fields["about"]), streams)
        except (ValueError, TypeError, LookupError):
            raise Damaged("is corrupt: it is malformed.") from None


def _ref(name: str, size: int) -> Ref:
    if not re.fullmatch("[0-9a-f]{64}", name):  # it becomes a path
        raise ValueError
    return Ref(name, int(size))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def check_blob(ref: Ref, data: bytes) -> bytes:
    if len(data) < ref.size:
        raise Damaged(f"is cut short: {ref.size - len(data):,} bytes are missing.")
    if _digest(data) != ref.name:
        raise Damaged("is corrupt: its checksum does not match.")
    return data


class _Item(NamedTuple):
    label: str  # decides where groups end, so one item's change moves no other group
    size: int
    identity: Hashable  # two items with the same one have the same bytes
    source: Span | PastCell | bytes

    def read(self) -> bytes:
        if isinstance(self.source, Span):
            return b"".join(self.source.chunks())
        return self.source if isinstance(self.source, bytes) else _line(self.source)


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


def _slices(label: str, span: Span) -> Iterator[_Item]:
    for at in range(0, span.size, _LARGEST_BLOB):
        part = Span(span.blob, span.start + at, min(_LARGEST_BLOB, span.size - at))
        yield _Item(label, part.size, part, part)


def _items(state: SavedState) -> dict[str, Iterable[_Item]]:
    parts = state.variables.parts if state.variables else ()
    files = [state.files[path] for path in sorted(state.files)]
    rows = ((e.path, _line([e.path, e.mode, span.size, e.mtime])) for e, span in files)
    return {
        "variables": (item for n, part in enumerate(parts) for item in _slices(str(n), part)),
        "data": (item for entry, span in files for item in _slices(entry.path, span)),
        "files": (_Item(path, len(row), row, row) for path, row in rows),
        "history": (
            _Item(str(cell["number"]), cell["size"] + 200, (cell["number"], cell["started"]), cell)
            for cell in state.history
        ),
    }


def _groups(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    """Each becomes a blob. A large item is alone, and small ones share one."""
    group: list[_Item] = []
    size = 0
    for item in items:
        if group and (item.size >= _USUAL_GROUP or size >= _LARGEST_GROUP):
            yield group
            group, size = [], 0
        group.append(item)
        size += item.size
        if zlib.crc32(item.label.encode(errors="replace")) % _USUAL_GROUP < item.size:
            yield group
            group, size = [], 0
    if group:
        yield group


class Packer:
    """Splits one key's successive states into blobs, and reads only what it has not seen."""

    def __init__(self) -> None:
        self._seen: dict[Hashable, Ref] = {}

    def pack(
        self, key: str, lease: str, state: SavedState, put: Callable[[str, bytes], None]
    ) -> Manifest:
        """The blobs of the last manifest that this gave must still be in the store."""
        seen: dict[Hashable, Ref] = {}
        streams: dict[str, list[Ref]] = {name: [] for name in STREAMS}
        for name, items in _items(state).items():
            for group in _groups(items):
                identity = tuple(item.identity for item in group)
                if not (ref := self._seen.get(identity)):
                    data = b"".join(item.read() for item in group)
                    put((ref := Ref(_digest(data), len(data))).name, data)
                seen[identity] = ref
                streams[name].append(ref)
        self._seen = seen
        about = {name: getattr(state, name) for name in ("image", "notice", "lost", "born", "new")}
        return Manifest(key, lease, about | {"arguments": state.arguments.given()}, streams)


def unpack(manifest: Manifest, read: Callable[[Ref], bytes], *, whole: bool) -> SavedState:
    """Unless it is `whole`, only the history and the list of the files can be used."""
    blob, parts = Blob(), []
    header = manifest.about | {"variables": sum(ref.size for ref in manifest.streams["variables"])}
    lines = {n: b"".join(map(read, manifest.streams[n])).splitlines() for n in ("files", "history")}
    try:
        header |= {name: list(map(json.loads, lines[name])) for name in lines}
        state, _ = checkpoint.parse(header, blob)
    except checkpoint.MALFORMED:
        raise Damaged("is corrupt: it is malformed.") from None
    for ref in manifest.streams["variables"] if whole else ():
        blob.append(read(ref))
        parts.append(blob.last(ref.size))
    for ref in manifest.streams["data"] if whole else ():
        blob.append(read(ref))
    variables = SavedVariables(tuple(parts)) if parts else None
    return replace(state, variables=variables, new=bool(header.get("new")))
