"""What a key has in the store, and how that becomes a state."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..session.recovery import checkpoint
from ..session.recovery.checkpoint import SavedState
from ..session.recovery.record import Status
from .content import StoredBlob, cutter
from .manifest import Damaged, Manifest, Ref, check_blob, unpack


class Contents(Protocol):
    """The blobs and the jobs of one key."""

    def where(self, name: str) -> str:
        """Of a blob, or of "manifest", for a message."""

    def blob(self, name: str) -> bytes:
        """It may raise FileNotFoundError."""

    def jobs(self) -> dict[str, bytes]:
        """Each one's record, by id."""


@dataclass(frozen=True)
class Head:
    """With no manifest and no error, nothing was ever saved."""

    lease: str
    status: Status
    saved_at: float
    contents: Contents
    manifest: Manifest | None = None
    format_1: Path | None = None
    error: str | None = None

    @classmethod
    def of(
        cls, home: str, data: bytes, status: Status, saved_at: float, contents: Contents
    ) -> Head:
        """From an encoded manifest."""
        try:
            manifest = Manifest.decode(data)
        except Damaged as problem:
            error = unreadable(contents.where("manifest"), problem)
            return cls(made_up_lease(home, data), status, saved_at, contents, error=error)
        return cls(manifest.lease, status, saved_at, contents, manifest)

    def load(
        self, *, whole: bool = True, leave: Callable[[Ref], StoredBlob] | None = None
    ) -> SavedState | None:
        """With `leave`, the files refer to the blobs that it gives, and none of those is read."""
        if self.error:
            raise ValueError(self.error)
        if not self.manifest:
            return checkpoint.read(self.format_1) if self.format_1 else None
        content = cutter(list(map(leave, self.manifest.streams["data"]))) if leave else None
        try:
            return unpack(
                self.manifest, lambda ref: read(self.contents, ref), whole=whole, content=content
            )
        except Damaged as problem:
            raise ValueError(unreadable(self.contents.where("manifest"), problem)) from None


def read(contents: Contents, ref: Ref) -> bytes:
    try:
        return check_blob(ref, contents.blob(ref.name))
    except FileNotFoundError:
        raise ValueError(unreadable(contents.where(ref.name), Damaged("is missing."))) from None
    except Damaged as problem:
        raise ValueError(unreadable(contents.where(ref.name), problem)) from None


def unreadable(where: str, problem: Damaged) -> str:
    return f"{where} {problem} It was left as it is; closing the key's session deletes it."


def home_of(key: str) -> str:
    """What the store calls a key."""
    return hashlib.sha256(key.encode()).hexdigest()


def made_up_lease(home: str, stamp: object) -> str:
    """The same id each time, for a state that holds none."""
    return hashlib.sha256(f"{home} {stamp}".encode()).hexdigest()[:16]
