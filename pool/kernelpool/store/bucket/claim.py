"""The ownership of one key in a bucket."""

from __future__ import annotations

import contextlib
import errno
import secrets
import threading
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...session.recovery.record import Status
from ..manifest import Manifest
from ..storage import Claim
from .entry import KEYS, BucketContents, Entry
from .s3 import Conflict

if TYPE_CHECKING:
    from .storage import Bucket

_TRIES = 4
_MOST_GARBAGE = 32


class Lost(OSError):
    def __init__(self) -> None:
        super().__init__(errno.ESTALE, "the key has passed to another pool")


class BucketClaim(Claim):
    """A change takes effect only through a write of the key's entry, on the condition that the
    entry is still this owner's. An object's name is never used twice, so a former owner's late
    upload or deletion touches nothing that a later owner lists.
    """

    contents: BucketContents

    def __init__(self, bucket: Bucket, home: str, found: Entry, etag: str, owner: str) -> None:
        contents = BucketContents(bucket.s3, bucket.name, home, found)
        jobs = {id: size for id, (_, size) in found.jobs.items()}
        super().__init__(bucket, home, found.head(contents), contents, jobs)
        self.is_closed = False
        self._bucket, self._s3, self._id = bucket, bucket.s3, owner
        self._entry = replace(found, epoch=found.epoch + 1, owner=owner)
        self._etag, self._serial = etag, found.serial
        self._is_certain = True  # false after a write that failed, which may yet take effect
        self._garbage: set[str] = set()
        self._last_status: Status | None = None
        self._is_released = False
        self._releasing = threading.Lock()

    def check(self) -> None:
        self._bucket.members.check()
        if self.lost.done() or self._id != self._bucket.members.id:
            raise Lost

    def lose(self) -> None:
        if not self.is_closed:
            with contextlib.suppress(Exception):  # two threads may find out at once
                self.lost.set_result(None)

    def commit(self, **changes: Any) -> None:
        self.check()
        self._serial += 1
        wanted, self._is_certain = replace(self._entry, serial=self._serial, **changes), False
        for tries_left in reversed(range(_TRIES)):
            try:
                self._etag = self._s3.put(f"{KEYS}/{self._home}", wanted.encode(), self._etag)
                break
            except Conflict:
                # It may have met a write of our own whose reply never came.
                found, etag = Entry.read(self._s3, self._home)
                is_ours = (found.owner, found.epoch) == (self._id, wanted.epoch)
                if not (is_ours or found == wanted or etag == self._etag):
                    self.lose()
                    raise Lost from None
                self._etag = etag
                if found == wanted:
                    break
                if not tries_left:
                    raise
        self._garbage |= self._entry.objects - wanted.objects - set(self.contents.blobs.values())
        self._entry, self._is_certain = wanted, True
        self.contents.job_objects = wanted.jobs

    def mark(self, status: Status) -> None:
        if self._entry.status not in (status, "unsaved"):
            self.commit(status=status, saved_at=self._entry.saved_at or time.time())

    def _begin_save(self) -> None:
        self.check()

    def _upload(self, data: bytes) -> str:
        """The object is garbage until the caller says otherwise."""
        self.check()
        self._garbage.add(name := f"{self._entry.epoch}-{secrets.token_hex(12)}")
        self._s3.put(self.contents.path(name), data)
        return name

    def _write_blob(self, name: str, data: bytes) -> None:
        uploaded = self._upload(data)
        self._garbage.remove(uploaded)
        self.contents.blobs[name] = uploaded

    def _write_manifest(self, manifest: Manifest | None) -> None:
        self.commit(
            status="awake",
            saved_at=time.time(),
            gone=None,
            blobs={name: self.contents.blobs[name] for name in manifest.blobs} if manifest else {},
            manifest=manifest.encode() if manifest else b"",
        )
        self._listed(manifest)

    def _write_job(self, id: str, record: bytes | None) -> None:
        jobs = {other: job for other, job in self._entry.jobs.items() if other != id}
        if record is not None:
            jobs[id] = (self._upload(record), len(record))
        self.commit(jobs=jobs)
        self._garbage -= self._entry.objects
        if len(self._garbage) > _MOST_GARBAGE:
            self._remove_garbage()

    def _keep_only(self, blobs: set[str], *, failed: bool) -> None:
        held = self.contents.blobs
        self._garbage.update(held.pop(name) for name in held.keys() - blobs)
        self._remove_garbage()

    def _remove_garbage(self) -> None:
        if self._is_certain:
            with contextlib.suppress(OSError):  # a later call, or `scan`, removes it
                self._s3.delete(*map(self.contents.path, self._garbage))
                self._garbage.clear()

    def delete(self, reason: str | None = None) -> None:
        # It stays the owner: if this fails the session goes on, although the write may come true.
        gone = reason or self._entry.gone
        self.commit(status=None, saved_at=0, gone=gone, blobs={}, jobs={}, manifest=b"")
        self._storage.set_size(self._home, None)
        self.close()

    def purge(self) -> None:
        """Remove the entry of a key that has no session. S3 takes no condition for this."""
        self.check()
        self.is_closed = self._is_released = True
        try:
            self._s3.delete(f"{KEYS}/{self._home}")
        except OSError:
            self._is_released = False
            self._bucket.release_later(self)
            raise
        self._bucket.released(self._home, self)

    def close(self, status: Status | None = None) -> None:
        if not self.is_closed:
            self.is_closed, self._packer, self._last_status = True, None, status
            try:
                self.release()
            except OSError:
                self._bucket.release_later(self)

    def release(self) -> None:
        """After `close`, until it has succeeded."""
        with self._releasing:
            if self._is_released:
                return
            status = self._entry.status
            if status == "awake" and self._last_status:
                status = self._last_status
            if self._id == self._bucket.members.id:
                with contextlib.suppress(Lost):
                    self.commit(owner="", status=status)
                    self._keep_only(set(self._entry.blobs), failed=False)
            self._is_released = True
            self._bucket.released(self._home, self)
