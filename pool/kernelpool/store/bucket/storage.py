"""The keys of a bucket: finding them, taking them, and cleaning up."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections import defaultdict
from collections.abc import Iterator

from ...config import Settings
from ...errors import KeyInUse
from ...tasks import log
from ..head import Head
from ..storage import HOME, TOMBSTONE_SECONDS, Storage
from .claim import BucketClaim, Lost
from .entry import BLOBS, KEYS, OBJECT, BucketContents, Entry, Unreadable
from .members import Member, Members
from .s3 import ABSENT, S3, Conflict, Listed, in_parallel

SHARED = "shared"
_REQUEST_SECONDS = 20.0
_RETRY_SECONDS = 1.0
_HELD_SECONDS = 5.0  # this pool's own clean-up holds a key for a moment
_TRIES = 4
# Some servers accept a conditional write to an object that is gone, so an empty entry has to stay.
_EMPTY_SECONDS = 24 * 3600
_PASSING = ("probes", "runs")  # folders whose objects go after that time too


class Bucket(Storage):
    advice = "Check that S3 is up, the bucket, the AWS_* environment variables and store_size."

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.name = str(settings.store).rstrip("/")
        self._held: dict[str, BucketClaim | None] = {}  # None while it is being taken
        self._held_changed = threading.Condition()
        self._unreleased: set[BucketClaim] = set()
        self._is_open = False

    def open(self) -> None:
        self.s3 = S3(self.name, _REQUEST_SECONDS, retries=3)
        if not self.s3.honours_conditions():
            raise ValueError(
                f"store: the server of {self.name} does not honour conditional writes (If-Match "
                "and If-None-Match), so two pools could own one key. Use Amazon S3, or a newer "
                "server that has them."
            )
        self.members = Members(self.name, self._lose_all)
        self.members.join()
        self._is_open = True
        if self.closed:  # its caller has given up
            self.leave()

    def leave(self) -> None:
        if self._is_open:
            self._is_open = False
            self._release_all()
            self.members.leave()

    # Reading

    def _head(self, home: str, entry: Entry) -> Head | None:
        return entry.head(BucketContents(self.s3, self.name, home, entry))

    def find(self, home: str) -> Head | None:
        return self._head(home, Entry.read(self.s3, home)[0])

    def tombstone(self, home: str) -> str | None:
        gone = Entry.read(self.s3, home)[0].gone
        return gone and ("stored_lifetime" if gone == "lifetime" else "dropped")

    def owner(self, home: str) -> Member | None:
        """The other pool that owns the key, unless it has been revoked."""
        owner = Entry.read(self.s3, home)[0].owner
        return self.members.find(owner) if owner else None

    def holds(self, home: str) -> bool:
        return bool((claim := self._held.get(home)) and not claim.is_closed)

    def is_claimed(self, home: str) -> bool:
        owner = self.owner(home)
        return bool(owner and self.members.is_alive(owner.id, wait=True) and self.owner(home))

    def _entries(self) -> Iterator[tuple[Listed, Entry | None]]:
        def read(listed: Listed) -> tuple[Listed, Entry | None]:
            try:
                return listed, Entry.read(self.s3, listed.name)[0]
            except Unreadable as error:
                log.warning("a key of the store was passed over: %s", error.strerror)
                return listed, None

        return in_parallel(read, (x for x in self.s3.list(KEYS) if HOME.fullmatch(x.name)))

    def heads(self) -> Iterator[Head]:
        is_alive = functools.cache(lambda id: bool(id and self.members.find(id)))
        for listed, entry in self._entries():
            if entry and not (listed.name in self._held or is_alive(entry.owner)):
                head = self._head(listed.name, entry)
                if head := self.unless_expired(listed.name, head):
                    yield head

    def shared(self, suffix: str) -> dict[str, bytes]:
        names = (each.name for each in self.s3.list(SHARED) if each.name.endswith(suffix))
        return {name: self.s3.get(f"{SHARED}/{name}")[0] for name in names}

    def share(self, name: str, data: bytes, *, replace: bool) -> bytes:
        return self.write_once(f"{SHARED}/{name}", data, None if replace else ABSENT)

    def write_once(self, name: str, data: bytes, etag: str | None = ABSENT) -> bytes:
        """What the object then holds."""
        for tries_left in reversed(range(_TRIES)):
            try:
                self.s3.put(name, data, etag)
                break
            except Conflict:
                if found := self.s3.get(name)[0]:
                    return found
                if not tries_left:
                    raise
        return data

    # Owning

    def claim(self, home: str, wait: bool = True) -> BucketClaim:
        if (earlier := self._held.get(home)) and earlier.is_closed:
            earlier.release()
        for _ in range(_TRIES):
            with self._held_changed:
                if not self._held_changed.wait_for(
                    lambda: home not in self._held, wait * _HELD_SECONDS
                ):
                    break
                self._held[home] = None
            try:
                self._held[home] = claim = self._unless_owned(home, wait)
            except BaseException:
                self.released(home, None)
                raise
            try:
                claim.commit()
                return claim
            except Lost:  # another pool was first, and may have let go since
                claim.close()
            except OSError:
                claim.is_closed = True
                self.release_later(claim)
                raise
        raise self.key_in_use()

    def _unless_owned(self, home: str, wait: bool) -> BucketClaim:
        self.members.check()
        own_id, waited_for = self.members.id, None
        while True:
            entry, etag = Entry.read(self.s3, home)
            if not (entry.owner and self.members.find(entry.owner)):
                return BucketClaim(self, home, entry, etag, own_id)
            if not wait or waited_for == entry.owner:
                raise self.key_in_use()
            self.members.is_alive(waited_for := entry.owner, wait=True)

    def released(self, home: str, claim: BucketClaim | None) -> None:
        with self._held_changed:
            if self._held.get(home) is claim:
                self._held.pop(home, None)
                self.set_claimed(home, False)
            self._unreleased -= {claim}
            self._held_changed.notify_all()

    def release_later(self, claim: BucketClaim) -> None:
        """Or no other pool could have the key for as long as this one lives."""

        def retry() -> None:
            while self._is_open and self._unreleased:
                time.sleep(_RETRY_SECONDS)
                self._release_all()

        with self._held_changed:
            is_first = not self._unreleased
            self._unreleased.add(claim)
        if is_first:
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                threading.Thread(target=retry, name="kernelpool-s3", daemon=True).start()

    def _release_all(self) -> None:
        with contextlib.suppress(OSError):
            for claim in list(self._unreleased):
                claim.release()

    def _lose_all(self) -> None:
        for claim in filter(None, list(self._held.values())):
            claim.lose()

    # Cleaning up

    def tidy(self) -> None:
        """It reads every key, so one pool does it for all, by its own size and expiry."""
        if self.members.is_first:
            self.members.has_had_others = bool(self.members.others)
            super().tidy()
        else:  # no scan here would ever find that the others have deleted these
            with self._lock:
                for home in self._sizes.keys() - self._claimed:
                    self._total -= self._sizes.pop(home)

    def after_save(self) -> None:
        if not self.members.has_had_others:  # else the sizes that this pool knows may be too high
            super().after_save()

    def scan(self) -> Iterator[tuple[str, float, int]]:
        # The blobs first: one that a later entry does not list will then never be listed.
        blobs: dict[str, dict[str, int]] = defaultdict(dict)
        for listed in self.s3.list(BLOBS):
            home, _, name = listed.name.partition("/")
            if HOME.fullmatch(home) and OBJECT.fullmatch(name):
                blobs[home][name] = listed.size
        now = time.time()
        for listed, entry in self._entries():
            home, sizes = listed.name, blobs.pop(listed.name, {})
            if not entry:
                continue
            self._remove_unlisted(home, entry, sizes)
            if entry.status:
                yield home, entry.saved_at, listed.size + sum(sizes.values())
            elif now - listed.modified > (TOMBSTONE_SECONDS if entry.gone else _EMPTY_SECONDS):
                with (
                    contextlib.suppress(KeyInUse),
                    contextlib.closing(self.claim(home, False)) as c,
                ):
                    if not c.head:
                        c.purge()
        for home, sizes in blobs.items():
            self.s3.delete(*(f"{BLOBS}/{home}/{name}" for name in sizes))
        for folder in _PASSING:
            old = (each for each in self.s3.list(folder) if now - each.modified > _EMPTY_SECONDS)
            self.s3.delete(*(f"{folder}/{each.name}" for each in old))
        self.members.forget_revoked()

    def _remove_unlisted(self, home: str, entry: Entry, sizes: dict[str, int]) -> None:
        """Not while the key has an owner, which may be about to list one. With `disk` it also
        reads files from blobs that it no longer lists, whichever epoch wrote them."""
        unlisted = set() if entry.owner else sizes.keys() - entry.objects
        self.s3.delete(*(f"{BLOBS}/{home}/{name}" for name in unlisted))
        for name in unlisted:
            del sizes[name]
