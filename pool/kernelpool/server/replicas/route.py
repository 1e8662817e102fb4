"""Decides where one request goes. A wrong choice costs only time: the store decides owners."""

from __future__ import annotations

import asyncio
import secrets
import time
from typing import TYPE_CHECKING

from ...errors import StoreError
from ...store.bucket import Member
from ...store.bucket.members import TAG_LENGTH
from ...tasks import settled
from ..frontend import TENANT
from ..problems import RETRY_SOON, Problem, stopping
from ..tenant import MADE_NAME
from .exchange import Exchange
from .handover import Handover
from .hops import Hop
from .peers import Peers

if TYPE_CHECKING:
    from ..service import Service

MAX_HOPS = 5
WAIT_SECONDS = 25.0  # for a session's replica to answer, or be revoked
_POLL_SECONDS = 0.1


class Route:
    """A choice is another replica, or None for this one."""

    def __init__(
        self,
        service: Service,
        peers: Peers,
        handover: Handover,
        exchange: Exchange,
        name: str | None,
    ) -> None:
        self._service, self._pool = service, service.pool
        self._peers, self._members, self._handover = peers, peers.members, handover
        self._hop, self._method = exchange.hop, exchange.scope.get("method")
        self._tag = name[1 : 1 + TAG_LENGTH] if name and MADE_NAME.fullmatch(name) else None
        self._keys: list[str] = []  # more than one if the tenant has adopted a token's sessions
        if name and not self._tag:
            self._keys = exchange.scope[TENANT].pool_keys(name)
        self.key = self._keys[0] if self._keys else ""
        self._deadline = 0.0  # from the first wait, for all of the request's tries

    def guess(self, last_served_by: str | None) -> Member | None:
        """For a client's own request, so that only the replica that is likeliest asks the store."""
        if not self.key or self._hop.number or any(map(self._pool.awake, self._keys)):
            return None
        if (last := self._peers.by_tag(last_served_by)) and self._peers.is_usable(last):
            return last
        return self._peers.place(self.key, self._to_avoid())

    async def choose(self) -> Member | None:
        if self.key:
            return await self._by_key()
        if self._tag:
            return await self._by_tag(self._tag)
        is_new_work = self._method == "POST" and not self._hop.number
        if self._service.draining or (is_new_work and not self._takes_sessions()):
            return self._place(secrets.token_hex(8))
        return None

    def next_hop(self) -> Hop:
        if self._hop.number >= MAX_HOPS:
            message = "The session is moving between replicas, and nothing was done. Try again."
            raise Problem(503, message, "backend", RETRY_SOON)
        return Hop(number=self._hop.number + 1, avoid=self._to_avoid())

    def _takes_sessions(self) -> bool:
        return self._members.is_valid and not self._service.draining and self._pool.check_ready()

    def _to_avoid(self) -> tuple[str, ...]:
        return self._hop.avoid if self._takes_sessions() else (*self._hop.avoid, self._members.tag)

    def _place(self, key: str) -> Member | None:
        """For a session that no replica has."""
        if self._hop.number >= 2 and self._takes_sessions():  # the replicas disagree on who is up
            return None
        if not (peer := self._peers.place(key, self._to_avoid())) and self._service.draining:
            raise stopping()
        return peer

    async def _by_tag(self, tag: str) -> Member | None:
        """A session with no key never leaves the replica that made it."""
        while tag != self._members.tag and (peer := await self._peers.find(tag)):
            if self._peers.is_usable(peer):
                return peer
            await self._wait_for(peer)
        return None

    async def _by_key(self) -> Member | None:
        while True:
            try:
                self._peers.check()
                if session := next(filter(None, map(self._pool.awake, self._keys)), None):
                    # One that is in use stays, or its cell could not be interrupted.
                    stays = not self._service.draining or session.expiry.calls
                    if stays or not await self._handover.of(session):
                        return None
                owner = await self._owner()
            except StoreError:
                # The others may reach the store. If they cannot, one of them says so.
                avoid = (self._members.tag,)
                if not self._hop.number and (peer := self._peers.place(self.key, avoid)):
                    return peer
                raise
            if not owner:  # or this replica, for a session that is just beginning
                is_here = any(map(self._peers.is_held_here, self._keys))
                return None if is_here else self._place(self.key)
            if self._peers.is_usable(owner):
                return owner
            if not (owner.address or owner.is_late):  # a pool that is no replica: KeyInUse
                return None
            await self._wait_for(owner)

    async def _owner(self) -> Member | None:
        asking = asyncio.gather(*map(self._peers.owner_of, self._keys))
        asking.add_done_callback(lambda done: done.cancelled() or done.exception())
        while not await settled(asking, _POLL_SECONDS):
            self._peers.check()  # which fails sooner than a request that gets no answer
        return next(filter(None, asking.result()), None)

    async def _wait_for(self, peer: Member) -> None:
        """Until it can be tried again, or has gone."""
        self._deadline = self._deadline or time.monotonic() + WAIT_SECONDS
        while self._members.others.get(peer.id) is peer and not self._peers.is_usable(peer):
            if time.monotonic() > self._deadline:
                break
            await asyncio.sleep(_POLL_SECONDS)
            if self.key and not self._members.is_valid:
                return
        if time.monotonic() > self._deadline:
            raise Problem(
                503,
                f"The replica {peer.tag}, which has this session, cannot be reached from the "
                f"replica {self._members.tag}. Nothing was done. The operator should check its "
                "advertise_url, and the network between the two.",
                "backend",
                RETRY_SOON,
            )
