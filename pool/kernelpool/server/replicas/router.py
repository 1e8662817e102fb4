"""One replica's part in serving a request: it serves it, or passes it on."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from functools import partial
from typing import TYPE_CHECKING, Any

from starlette.requests import HTTPConnection, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...errors import KernelPoolError, KeyInUse, StoreError
from ...pool.leases import Latest
from ...store.bucket import Address, Bucket, Member
from ...store.record import ANSWER_SECONDS
from ...tasks import log, within
from ..frontend import FAILURE, Answers, SessionOf
from ..problems import RETRY_SOON, Problem, stopping
from ..signing import shared_secret
from ..tenant import Tenant
from .exchange import HOP, SERVED_BY, Exchange
from .forwarding import Forwarder, Unreachable
from .handover import Handover
from .hops import HEADER, SECRET_FILE, Hop, HopSigner
from .left_behind import LeftBehind
from .peers import Peers
from .route import Route

if TYPE_CHECKING:
    from ..service import Service

ASK_SECONDS = 10.0
_WATCH_SECONDS = 0.25
_REPLY_HEADS = ("http.response.start", "websocket.http.response.start")


class Router:
    def __init__(self, service: Service, url: str) -> None:
        self._service, self._pool = service, service.pool
        self._address = Address(url, service.tls.fingerprint() if service.tls else None)
        self._owners: Latest[str] = Latest(100_000)  # by key, the tag of the last to serve it
        self._handover = Handover(service.pool)
        self._under_way: set[Exchange] = set()  # the requests that others serve, or may
        self._watching: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Once the pool is open. From here on the other replicas send requests."""
        store = self._pool.store
        assert store and isinstance(store.storage, Bucket)
        self._store, self._bucket, self._members = store, store.storage, store.storage.members
        secret = await shared_secret(store, SECRET_FILE, "needs a restart of every replica")
        self._signer = HopSigner(secret)
        self._peers = Peers(store, store.storage, self._address.url)
        self.left_behind = LeftBehind(store, self._members)
        store.tag = self._members.tag
        await store.call(partial(self._members.advertise, self._address), "used", ANSWER_SECONDS)
        self._forwarder = Forwarder(self._signer)
        self._watching = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            self._forwarder.abort_unless_in(self._members.others)

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
            await self._forwarder.close()

    @property
    def is_open(self) -> bool:
        return bool(self._watching)

    @property
    def tag(self) -> str:
        """This replica's name."""
        return self._members.tag

    @property
    def is_forwarding(self) -> bool:
        """A websocket does not count: its client can connect again, and loses no cell."""
        return bool(self._under_way)

    async def hand_over_idle(self) -> bool:
        """Begin to put idle keyed sessions to sleep. Whether any keyed session is still awake."""
        return await self._handover.of_idle()

    async def withdraw(self) -> None:
        """Return once the other replicas have had the time to see that this one is going."""
        with contextlib.suppress(StoreError):
            await self._store.call(partial(self._members.advertise, None), "used", ANSWER_SECONDS)
        if self._peers.all():
            await asyncio.sleep(self._members.expiry / 4)

    # For the guard

    async def accept(self, scope: Scope, headers: dict[bytes, str]) -> None:
        """If the request says that a replica sent it, check that."""
        if HEADER not in headers:
            return
        await self._service.started.wait()
        if not self.is_open:
            raise stopping()
        scope[HOP] = hop = self._signer.check_request(headers[HEADER], scope)
        if hop.target != self._members.id and hop.target.startswith(self.tag):
            # It waited in a socket while this process was paused, and its sender has given up.
            raise Problem(
                503, "This request came too late, and was not run.", "backend", RETRY_SOON
            )

    def reply_headers(self, scope: Scope) -> list[tuple[bytes, bytes]]:
        headers = []
        if hop := scope.get(HOP):
            proof = self._signer.reply(hop.nonce, scope.get(SERVED_BY, self.tag))
            headers.append((HEADER, proof.encode()))
        if self._service.draining and scope["type"] == "http":
            headers.append((b"connection", b"close"))  # so that none is reused just as it closes
        return headers

    async def serve(
        self, session_of: SessionOf, local: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Serve the request with `local`, or have another replica serve it."""
        exchange, is_http = Exchange(scope, receive, send), scope["type"] == "http"
        if exchange.hop.local:
            await local(scope, receive, send)
            return
        asked = Request(scope, exchange.receive) if is_http else HTTPConnection(scope)
        self._under_way.update([exchange] * is_http)
        try:
            await self._deliver(local, exchange, await session_of(asked))
        finally:
            self._under_way.discard(exchange)

    async def _deliver(self, local: ASGIApp, exchange: Exchange, name: str | None) -> None:
        scope = exchange.scope
        route = Route(self._service, self._peers, self._handover, exchange, name)
        peer = route.guess(self._owners.get(route.key)) or await route.choose()
        while True:
            exchange.rewind()
            if not peer:
                if not (peer := await self._serve_here(local, exchange, route)):
                    return
                continue
            try:
                await self._forwarder.forward(peer, route.next_hop(), exchange)
            except Unreachable as error:
                log.warning("the replica %s cannot be reached: %s", peer.tag, error)
                self._peers.failed(peer)
                peer = await route.choose()
            else:
                if route.key and SERVED_BY in scope:
                    self._owners.put(route.key, scope[SERVED_BY])
                return

    async def _serve_here(self, local: ASGIApp, exchange: Exchange, route: Route) -> Member | None:
        """If another replica has just taken the key, nothing was done, and this gives that one."""
        scope, winner = exchange.scope, None
        self._owners.pop(route.key, None)
        self._under_way.discard(exchange)

        async def send(message: Message) -> None:
            nonlocal winner
            if message["type"] in _REPLY_HEADS and isinstance(scope.pop(FAILURE, None), KeyInUse):
                with contextlib.suppress(Problem, KernelPoolError):
                    winner = await route.choose() if route.key and exchange.can_rewind else None
            if not winner:
                await exchange.send(message)

        await local(scope, exchange.receive, send)
        return winner

    # For the frontends

    def is_asked(self, request: HTTPConnection) -> bool:
        return bool(request.scope.get(HOP, Hop()).local)

    async def ask_others(self, request: HTTPConnection, query: str | None = None) -> Answers:
        if self.is_asked(request):
            return Answers([], True)
        scope = dict(request.scope) | ({} if query is None else {"query_string": query.encode()})

        async def ask(peer: Member) -> Any:
            with contextlib.suppress(asyncio.TimeoutError):
                if self._peers.is_usable(peer):
                    return await within(self._forwarder.ask(peer, scope), ASK_SECONDS)
            return None

        bodies = await asyncio.gather(*map(ask, self._peers.all()))
        complete = None not in bodies and self._members.is_valid
        return Answers([body for body in bodies if body is not None], complete)

    async def pin(self, tenant: Tenant, idempotency_key: str) -> str:
        """For a call that has no session: a name that leads every repeat of it to one replica."""
        digest = hashlib.sha256(f"{tenant.id}/{idempotency_key}".encode()).hexdigest()
        peer = self._peers.place(digest, [self.tag]) if self._service.draining else None
        write = partial(self._bucket.write_once, f"runs/{digest}", (peer or self).tag.encode())
        tag = (await self._store.call(write, "written", ANSWER_SECONDS)).decode(errors="replace")
        if tag != self.tag and not await self._peers.find(tag):
            raise Problem(
                410,
                "The replica that had this idempotency key has stopped. The cell may have run in "
                "whole, in part or not at all, and it is not run again under that key.",
                "closed",
                reason="closed",
            )
        return f"~{tag:0<16}"
