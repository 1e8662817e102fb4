"""Copies what one store holds into another. It overwrites nothing, so it can be repeated."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ..errors import KeyInUse
from .folder import Folder
from .head import Head, read
from .storage import Claim, Storage

_SHARED = (".secret", ".tenant")


class Outcome(NamedTuple):
    name: str  # the key, or else the store's name for it
    copied: bool
    problem: str | None = None  # with neither, the target has it already


def copy_shared(source: Folder, target: Storage) -> list[str]:
    """The small files beside the keys. It names those of which the target has another."""
    files = {name: data for suffix in _SHARED for name, data in source.shared(suffix).items()}
    return [name for name, data in files.items() if target.share(name, data, replace=False) != data]


def copy_keys(source: Folder, target: Storage) -> Iterator[Outcome]:
    for home in source.homes():
        head = source.find(home)
        name = head.manifest.key if head and head.manifest and head.manifest.key else home
        try:
            if source.is_claimed(home):
                yield Outcome(name, False, "A pool has it awake. Stop that pool, and copy again.")
            elif head:
                yield Outcome(name, _copy_key(home, head, target))
            elif not target.find(home) and (reason := source.tombstone(home)):
                target.claim(home).delete("lifetime" if reason == "stored_lifetime" else reason)
        except KeyInUse:
            yield Outcome(name, False, "The bucket has another session under this key.")
        except ValueError as error:
            yield Outcome(name, False, str(error))


def _copy_key(home: str, head: Head, target: Storage) -> bool:
    if head.error:
        raise ValueError(head.error)
    if there := target.find(home):
        if there.lease != head.lease and (head.manifest or head.format_1):
            raise target.key_in_use()
        return False
    with contextlib.closing(target.claim(home, wait=False)) as claim:
        if claim.head:
            raise target.key_in_use()
        _write(claim, head)
        claim.close(head.status)
    return True


def _write(claim: Claim, head: Head) -> None:
    """The state comes last, so a copy that is cut short leaves the key with no session."""
    for id, record in head.contents.jobs().items():
        claim.save_job(id, record)
    if head.manifest:
        claim.copy(head.manifest, lambda ref: read(head.contents, ref))
    elif state := head.load():
        claim.save("", head.lease, state)  # format 1 does not hold its key
    else:
        claim.mark("awake")
