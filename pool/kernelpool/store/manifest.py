"""A state as a small manifest and blobs that are named by their content. It does no store I/O."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..arguments import LeaseArguments
from ..session.recovery import checkpoint
from ..session.recovery.checkpoint import SavedState
from ..session.recovery.variables import SavedVariables
from ..session.temp_blob import Blob
from ..session.workspace.content import Content

VERSION = 2
STREAMS = ("variables", "data", "files", "history")

_FILE = re.compile(rb"kernelpool store (\d{1,9})\n(?:(.*)\n([0-9a-f]{64})\n)?", re.S)


class Ref(NamedTuple):
    name: str  # the SHA-256 of the blob
    size: int

    @classmethod
    def of(cls, data: bytes) -> Ref:
        return cls(_digest(data), len(data))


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


def unpack(
    manifest: Manifest,
    read: Callable[[Ref], bytes],
    *,
    whole: bool,
    content: Callable[[int, int], Content] | None = None,
) -> SavedState:
    """Unless it is `whole`, the variables cannot be used, and nor can the files without `content`.

    That gives a file from its offset in the data and its size, so that no data is read.
    """
    blob, parts = Blob(), []
    start = sum(ref.size for ref in manifest.streams["variables"])
    header = manifest.about | {"variables": start}
    lines = {n: b"".join(map(read, manifest.streams[n])).splitlines() for n in ("files", "history")}
    in_data = (lambda offset, size: content(offset - start, size)) if content else None
    try:
        header |= {name: list(map(json.loads, lines[name])) for name in lines}
        state, _ = checkpoint.parse(header, blob, in_data)
    except checkpoint.MALFORMED:
        raise Damaged("is corrupt: it is malformed.") from None
    for ref in manifest.streams["variables"] if whole else ():
        blob.append(read(ref))
        parts.append(blob.last(ref.size))
    for ref in manifest.streams["data"] if whole and not content else ():
        blob.append(read(ref))
    variables = SavedVariables(tuple(parts)) if parts else None
    return replace(state, variables=variables, new=bool(header.get("new")))
