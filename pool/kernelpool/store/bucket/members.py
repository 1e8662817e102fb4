"""Which pools on a bucket are alive. No pool reads another's clock.

Each pool rewrites one object as its heartbeat. It acts on its keys only for a while after it sent
a heartbeat that was accepted. Another pool that has seen the same heartbeat for a longer while
revokes it, by emptying the object. Both are conditional writes, so only one of them can succeed.
"""

from __future__ import annotations

import contextlib
import errno
import json
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ...tasks import log
from .s3 import ABSENT, S3, Conflict, Listed

EXPIRY_SECONDS = 8.0  # a heartbeat that has stood for this long is revoked
# As parts of that time.
_BEAT, _LATE, _VALID = 0.125, 0.45, 0.7
# Some servers accept a conditional write to an object that is gone, so a revocation has to stay.
_REVOKED_SECONDS = 24 * 3600
_FOLDER = "pools"
TAG_LENGTH = 6


def _now() -> float:
    """Unlike Linux's monotonic clock, it goes on while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Address(NamedTuple):
    """Where a replica of the service is reached."""

    url: str
    certificate: str | None  # the SHA-256 of the one that it shows to other replicas


@dataclass(eq=False)
class Member:
    """Another pool."""

    id: str
    expiry: float
    address: Address | None
    seen: Listed  # its latest heartbeat
    since: float  # from when that counts as unchanged
    is_late: bool = False

    @property
    def tag(self) -> str:
        return self.id[:TAG_LENGTH]


class Members:
    """A pool's `tag` lasts. Its `id` is the tag and a number, which rises when it is revoked."""

    def __init__(self, url: str, on_revoked: Callable[[], object]) -> None:
        self.tag = self.id = ""
        self.others: dict[str, Member] = {}  # by id; it is replaced, and never changed
        self.has_had_others = False
        self.expiry = EXPIRY_SECONDS
        self._s3 = S3(url, max(2.0, self.expiry / 4), retries=1)
        self._on_revoked = on_revoked
        self._address: Address | None = None
        self._joins = self._beats = 0
        self._etag: str | None = None  # unknown after a failure
        self._valid_until = self._listed_at = 0.0
        self._failure: str | None = None
        self._beating, self._listing = threading.Lock(), threading.Lock()
        self._listed = threading.Condition()
        self._left = threading.Event()
        self._threads: list[threading.Thread] = []

    def join(self) -> None:
        self.look()
        while not self.tag or any(other.tag == self.tag for other in self.others.values()):
            self.tag = secrets.token_hex(TAG_LENGTH // 2)
        self._take_new_id()
        self._beat()
        for work in (self._beat, self.look):
            thread = threading.Thread(None, self._repeat, "kernelpool-s3", [work], daemon=True)
            thread.start()
            self._threads.append(thread)

    def leave(self) -> None:
        """Any key that still names this pool is then free at once."""
        self._left.set()
        for thread in self._threads:
            thread.join()
        self._valid_until = 0
        if self.id:
            with contextlib.suppress(OSError):  # then the others revoke it
                self._s3.delete(f"{_FOLDER}/{self.id}")

    def advertise(self, address: Address | None) -> None:
        """If this raises, the next heartbeat has it."""
        self._address = address
        self._beat()

    def _repeat(self, work: Callable[[], None]) -> None:
        while not self._left.wait(_BEAT * self.expiry):
            with contextlib.suppress(OSError):  # `check` reports it, once it matters
                work()

    # This pool

    @property
    def is_valid(self) -> bool:
        return _now() < self._valid_until

    @property
    def is_first(self) -> bool:
        """Replicas come before other pools, such as a script's, and then the lowest id."""
        own = (not self._address, self.id)
        return all(own < (not other.address, other.id) for other in self.others.values())

    def check(self) -> None:
        """Raise unless no other pool can have taken this one's keys."""
        if not self.is_valid:
            raise OSError(errno.ETIMEDOUT, self._failure or "this pool's heartbeat is overdue")

    def _take_new_id(self) -> None:
        self._valid_until, self._etag = 0, ABSENT
        self._joins += 1
        self.id = f"{self.tag}-{self._joins}"

    def _beat(self) -> None:
        with self._beating:
            try:
                try:
                    self._write_beat()
                except Conflict:
                    self._write_beat()
            except OSError as error:
                if not self._failure and self._threads:
                    log.warning("this pool's heartbeat failed: %s", error.strerror)
                self._failure = error.strerror
                raise
            if self._failure:
                log.warning("this pool's heartbeat reaches the store again")
            self._failure = None

    def _write_beat(self) -> None:
        if self._etag is None or (self._etag and not self.is_valid):
            data, self._etag = self._s3.get(f"{_FOLDER}/{self.id}")
            if not data:
                log.error("this pool was cut off from the store for too long, and lost its keys")
                self._take_new_id()
                self._on_revoked()
        self._beats += 1
        # Of one length, so that the listing's sizes show when the address has changed.
        beat = {"beat": f"{self._beats:012}", "expiry": self.expiry, "address": self._address}
        etag, self._etag, sent_at = self._etag, None, _now()
        self._etag = self._s3.put(f"{_FOLDER}/{self.id}", json.dumps(beat).encode(), etag)
        self._valid_until = sent_at + _VALID * self.expiry

    # The others

    def look(self) -> None:
        """List the heartbeats, and revoke those that have expired."""
        with self._listing:
            asked_at, others = _now(), {}
            listing = [each for each in self._s3.list(_FOLDER) if each.size]
            now = _now()
            # After an outage every heartbeat is old. The first pool back must not revoke them all.
            was_cut_off = now - self._listed_at > _LATE * self.expiry or not self.is_valid
            for seen in listing:
                if seen.name[:TAG_LENGTH] == self.tag or not (member := self._member(seen)):
                    continue
                if seen.etag != member.seen.etag:
                    member.seen, member.since, member.is_late = seen, now, False
                elif was_cut_off:
                    member.since = max(member.since, now)
                elif asked_at - member.since > member.expiry and self._revoke(seen):
                    continue
                member.is_late = asked_at - member.since > _LATE * member.expiry
                others[member.id] = member
            self.others, self._listed_at = others, now
            self.has_had_others |= bool(others)
        with self._listed:
            self._listed.notify_all()

    def _member(self, seen: Listed) -> Member | None:
        if (known := self.others.get(seen.name)) and known.seen.size == seen.size:
            return known
        if not (data := self._s3.get(f"{_FOLDER}/{seen.name}")[0]):
            return None
        try:
            beat = json.loads(data)
            expiry, address = float(beat["expiry"]), beat["address"] and Address(*beat["address"])
        except (ValueError, TypeError, LookupError):
            expiry, address = self.expiry, None
        return Member(seen.name, expiry, address, seen, _now())

    def _revoke(self, seen: Listed) -> bool:
        try:
            self._s3.put(f"{_FOLDER}/{seen.name}", b"", seen.etag)
        except Conflict:
            return False
        log.warning("the pool %s has no heartbeat, so its keys are free", seen.name)
        return True

    def find(self, id: str) -> Member | None:
        """None only if that pool will never act under this id again."""
        if id not in self.others and id[:TAG_LENGTH] != self.tag:
            if not self._s3.get(f"{_FOLDER}/{id}")[0]:
                return None
            self.look()  # it has joined since the last listing
        return self.others.get(id)

    def is_alive(self, id: str, *, wait: bool) -> bool:
        """With `wait`, by a heartbeat that comes after this call, or by a revocation."""
        if wait:
            self.look()
        if not (member := self.find(id)):
            return False
        seen = member.seen

        def is_decided() -> bool:
            return self.others.get(id) is not member or member.seen is not seen

        with self._listed:
            self._listed.wait_for(is_decided, wait * 2 * member.expiry)
        return id in self.others

    def forget_revoked(self) -> None:
        old = time.time() - _REVOKED_SECONDS
        listing = self._s3.list(_FOLDER)
        self._s3.delete(
            *(f"{_FOLDER}/{x.name}" for x in listing if not x.size and x.modified < old)
        )
