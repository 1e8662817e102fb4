"""The other replicas: which can be reached, and which of them a session goes to."""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from collections.abc import Collection

from ...errors import StoreError
from ...store import Store
from ...store.bucket import Bucket, Member
from ...store.head import home_of
from ...store.record import ANSWER_SECONDS


class Peers:
    def __init__(self, store: Store, bucket: Bucket, own_url: str) -> None:
        self.members = bucket.members
        self._store, self._bucket, self._own_url = store, bucket, own_url
        # With the heartbeat that each had then: the next one earns it another try.
        self._failed: weakref.WeakKeyDictionary[Member, object] = weakref.WeakKeyDictionary()

    def all(self) -> list[Member]:
        return [member for member in self.members.others.values() if member.address]

    def by_tag(self, tag: str | None) -> Member | None:
        return next((m for m in self.members.others.values() if m.tag == tag), None)

    async def find(self, tag: str) -> Member | None:
        """As `by_tag`, but also one that has only just started."""
        if not ((known := self.by_tag(tag)) and known.address) and self.members.is_valid:
            with contextlib.suppress(StoreError):
                await self._store.call(self.members.look, "read", ANSWER_SECONDS)
        return found if (found := self.by_tag(tag)) and found.address else None

    def check(self) -> None:
        """Raise while this replica is cut off from the store."""
        try:
            self.members.check()
        except OSError as error:
            raise self._store.error("used", error.strerror or "") from None

    def is_held_here(self, key: str) -> bool:
        return self._bucket.holds(home_of(key))

    async def owner_of(self, key: str) -> Member | None:
        return await self._store.record(key).ask(self._bucket.owner)

    def is_usable(self, member: Member) -> bool:
        """One with our own address is this replica's predecessor, which has yet to be revoked."""
        return bool(
            member.address
            and member.address.url != self._own_url
            and not member.is_late
            and self._failed.get(member) is not member.seen
        )

    def failed(self, member: Member) -> None:
        self._failed[member] = member.seen

    def place(self, key: str, avoid: Collection[str]) -> Member | None:
        """By rendezvous hashing, so that replicas mostly agree. None is this one, or nobody."""
        usable: dict[str, Member | None] = {self.members.tag: None}
        usable |= {each.tag: each for each in self.all() if self.is_usable(each)}
        ranked = (
            (hashlib.sha256(f"{tag} {key}".encode(errors="replace")).digest(), tag)
            for tag in usable
            if tag not in avoid
        )
        return usable.get(max(ranked, default=(b"", ""))[1])
