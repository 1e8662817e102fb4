"""Passes a request, or a websocket, on to another replica, and its reply back."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import re
import socket
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import aiohttp
from starlette.types import Scope
from yarl import URL

from ...store.bucket import Member
from ...tasks import log
from ...wire import socket_options
from .. import request_id
from ..frontend import CLOSE
from ..problems import RETRY_SOON, Problem, stopping
from ..tls import REPLICA_NAME
from .exchange import SERVED_BY, Exchange
from .hops import HEADER, Hop, HopSigner

CONNECT_SECONDS = 2.0
KEEP_ALIVE_SECONDS = 30  # shorter than the server's, so that this side closes first

_OF_ONE_CONNECTION = frozenset(
    b"connection keep-alive transfer-encoding upgrade te trailer expect date".split()
) | {HEADER}
_HEADER = HEADER.decode()
# aiohttp would change or refuse any others.
_METHODS = frozenset(["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"])
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class Unreachable(Exception):
    """The request was not sent."""


class _Broken(Exception):
    """The request was sent, in whole or in part."""


class _NoReplica(_Broken):
    """The reply was not signed."""


def _headers_to_pass(scope: Scope) -> list[tuple[str, str]]:
    dropped = _OF_ONE_CONNECTION | {request_id.HEADER}
    if any(name == b"transfer-encoding" for name, _ in scope["headers"]):
        dropped |= {b"content-length"}  # the chunks decide here, so it must not decide there
    headers = []
    for name, value in scope["headers"]:
        if name not in dropped and not name.startswith(b"sec-websocket-"):
            if _CONTROL.search(value):
                raise Problem(400, f"The header {name.decode():.80} has a control character.")
            headers.append((name.decode(), value.decode(errors="replace")))
    return headers


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    for option in socket_options():
        made.setsockopt(*option)
    return made


async def _send_once(
    request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp would repeat a PUT or a DELETE whose connection broke. It does not know these."""
    try:
        return await handler(request)
    except (
        aiohttp.ClientConnectorError,
        aiohttp.ConnectionTimeoutError,
        aiohttp.ServerFingerprintMismatch,
    ) as error:
        raise Unreachable(str(error)) from None
    except (aiohttp.ClientError, OSError) as error:
        raise _Broken from error


class Forwarder:
    def __init__(self, signer: HopSigner) -> None:
        self._signer = signer
        self._under_way: dict[asyncio.Future[None], str] = {}  # what aborts each, and to whom
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, socket_factory=_socket
            ),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            middlewares=[_send_once],
            max_field_size=65_536,  # a download's name
        )

    async def close(self) -> None:
        self.abort_unless_in({})
        await self._http.close()

    def abort_unless_in(self, alive: dict[str, Member]) -> None:
        """A replica that is paused or cut off leaves its connections open."""
        for aborted, id in self._under_way.items():
            if id not in alive and not aborted.done():
                aborted.set_result(None)

    def _request(self, peer: Member, hop: Hop, scope: Scope) -> tuple[dict[str, Any], str]:
        assert peer.address
        if self._http.closed:
            raise stopping()
        signed, nonce = self._signer.request(hop._replace(target=peer.id), scope)
        headers = _headers_to_pass(scope)
        headers += [(_HEADER, signed), (request_id.HEADER.decode(), request_id.of(scope))]
        scheme, _, authority = peer.address.url.partition("://")
        path, query = (scope[part].decode("latin-1") for part in ("raw_path", "query_string"))
        url = URL.build(
            scheme=scheme, authority=authority, path=path, query_string=query, encoded=True
        )
        request: dict[str, Any] = {"url": url, "headers": headers}
        if certificate := peer.address.certificate:
            request |= {"ssl": _pinned(certificate), "server_hostname": REPLICA_NAME}
        return request, nonce

    def _check(self, reply: aiohttp.ClientResponse, nonce: str) -> str:
        if not (served_by := self._signer.check_reply(reply.headers.get(_HEADER, ""), nonce)):
            raise _NoReplica(f"{reply.url.origin()} answered {reply.status}, but not as a replica")
        return served_by

    async def ask(self, peer: Member, scope: Scope) -> Any:
        """The JSON that this GET gives on that replica alone, or None if there is no such reply."""
        request, nonce = self._request(peer, Hop(number=1, local=True), {**scope, "method": "GET"})
        request["headers"] = [each for each in request["headers"] if each[0] != "content-length"]
        with contextlib.suppress(Unreachable, _Broken, aiohttp.ClientError):
            async with self._http.get(**request, allow_redirects=False) as reply:
                self._check(reply, nonce)
                return await reply.json() if reply.status == 200 else None
        return None

    async def forward(self, peer: Member, hop: Hop, exchange: Exchange) -> None:
        """It raises Unreachable if nothing was sent, and never sends anything twice."""
        kind, scope = exchange.scope["type"], exchange.scope
        if scope.get("method", "GET") not in _METHODS:
            raise Problem(405, "Method Not Allowed")
        relay = _Relay(exchange)
        request, nonce = self._request(peer, hop, scope)
        work = self._pass_request if kind == "http" else self._pass_websocket
        aborted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._under_way[aborted] = peer.id
        try:
            await relay.run(work(relay, request, nonce), aborted)
        except _NoReplica as error:
            log.warning("check the advertise_url of the replica %s: %s", peer.tag, error)
            raise Problem(
                502,
                f"What answered at the address of the replica {peer.tag} is no replica of this "
                "service. The call was not sent again. The operator should check that replica's "
                "advertise_url.",
                "backend",
                RETRY_SOON,
            ) from None
        except (_Broken, aiohttp.ClientError):
            if not relay.has_replied:
                raise Problem(
                    502,
                    "The replica that had this request stopped answering, so the call may or may "
                    "not have been done. It was not sent again. The session's next result says "
                    "what state it has.",
                    "backend",
                    RETRY_SOON,
                ) from None
            if kind == "http":  # a reply that is cut short must not look whole
                scope["state"][CLOSE]()
                await relay.until_disconnect()
            else:
                with contextlib.suppress(RuntimeError, OSError):
                    await exchange.send({"type": "websocket.close", "code": 1012})
        finally:
            del self._under_way[aborted]

    async def _pass_request(self, relay: _Relay, request: dict[str, Any], nonce: str) -> None:
        scope = relay.exchange.scope
        async with self._http.request(
            scope["method"], **request, data=await relay.body(), allow_redirects=False
        ) as reply:
            scope[SERVED_BY] = self._check(reply, nonce)
            await relay.reply(reply, "http.response")

    async def _pass_websocket(self, relay: _Relay, request: dict[str, Any], nonce: str) -> None:
        exchange = relay.exchange

        async def check(
            sent: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
        ) -> aiohttp.ClientResponse:
            reply = await _send_once(sent, handler)
            with contextlib.ExitStack() as unless_upgraded:
                unless_upgraded.callback(reply.close)
                exchange.scope[SERVED_BY] = self._check(reply, nonce)
                if reply.status != 101:
                    await relay.reply(reply, "websocket.http.response")
                    raise _Refused
                unless_upgraded.pop_all()
            return reply

        # A session of its own, as only that can give a websocket's handshake a middleware.
        http = aiohttp.ClientSession(
            connector=self._http.connector,
            connector_owner=False,
            timeout=self._http.timeout,
            middlewares=[check],
        )
        await exchange.receive()  # websocket.connect
        offered = exchange.scope.get("subprotocols", ())
        with contextlib.suppress(_Refused):
            async with http, http.ws_connect(**request, protocols=offered, max_msg_size=0) as peer:
                await relay.frames(peer)


class _Refused(Exception):
    """The replica's reply has been passed on."""


@functools.lru_cache(4096)
def _pinned(certificate: str) -> aiohttp.Fingerprint:
    """The same object each time, as connections are pooled by it."""
    return aiohttp.Fingerprint(bytes.fromhex(certificate))


class _Relay:
    """The client's side of one try."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self.has_replied = False
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._reading: asyncio.Task[None] | None = None

    async def run(self, work: Coroutine[Any, Any, None], aborted: asyncio.Future[None]) -> None:
        """Ending early closes the connection to the replica, which stops a cell as a client's
        hanging up does."""
        task = asyncio.create_task(work)
        try:
            await asyncio.wait([task, aborted, self._ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in filter(None, (task, self._reading)):
                each.cancel()
                each.add_done_callback(lambda done: done.cancelled() or done.exception())
        if self._ended.done():
            return self._ended.result()
        if not task.done():
            raise _Broken
        return task.result()

    def _end(self, problem: Problem | None = None) -> None:
        if problem and not self._ended.done():
            self._ended.set_exception(problem)
        elif not self._ended.done():
            self._ended.set_result(None)

    async def until_disconnect(self) -> None:
        with contextlib.suppress(Problem):
            while (await self.exchange.receive())["type"] != "http.disconnect":
                pass

    def _watch_client(self) -> None:
        self._reading = asyncio.create_task(self.until_disconnect())
        self._reading.add_done_callback(lambda done: None if done.cancelled() else self._end())

    async def _piece(self) -> tuple[bytes, bool]:
        try:
            message = await self.exchange.receive()
            if message["type"] == "http.request":
                if not (more := message.get("more_body", False)):
                    self._watch_client()
                return message.get("body", b""), more
            self._end()
        except Problem as problem:  # too large, or too slow
            self._end(problem)
        # Until it is cancelled: the replica must not take what came so far for the whole body.
        return await asyncio.get_running_loop().create_future()  # type: ignore[no-any-return]

    async def body(self) -> bytes | AsyncIterator[bytes] | None:
        async def pieces(piece: bytes, more: bool) -> AsyncIterator[bytes]:
            yield piece
            while more:
                piece, more = await self._piece()
                yield piece

        first, more = await self._piece()
        return pieces(first, more) if more else first or None

    async def reply(self, reply: aiohttp.ClientResponse, kind: str) -> None:
        send = self.exchange.send
        headers = [(name.lower(), value) for name, value in reply.raw_headers]
        headers = [each for each in headers if each[0] not in _OF_ONE_CONNECTION]
        self.has_replied = True
        await send({"type": f"{kind}.start", "status": reply.status, "headers": headers})
        more = True
        while more:
            piece = await reply.content.readany()
            more = not reply.content.at_eof()
            if not more and self._reading:
                self._reading.cancel()  # the server reports a finished reply as a disconnect
            await send({"type": f"{kind}.body", "body": piece, "more_body": more})

    async def frames(self, peer: aiohttp.ClientWebSocketResponse[Any]) -> None:
        exchange = self.exchange

        async def from_client() -> None:
            with contextlib.suppress(aiohttp.ClientError, OSError):
                while (event := await exchange.receive())["type"] == "websocket.receive":
                    text = event.get("text")
                    await (peer.send_bytes(event["bytes"]) if text is None else peer.send_str(text))
                self._end()

        self.has_replied = True
        await exchange.send({"type": "websocket.accept", "subprotocol": peer.protocol})
        self._reading = asyncio.create_task(from_client())
        kinds = {aiohttp.WSMsgType.TEXT: "text", aiohttp.WSMsgType.BINARY: "bytes"}
        with contextlib.suppress(RuntimeError, OSError):  # the client has gone
            while (frame := await peer.receive()).type in kinds:
                await exchange.send({"type": "websocket.send", kinds[frame.type]: frame.data})
            if frame.type is not aiohttp.WSMsgType.CLOSE:
                raise _Broken
            close = {"code": frame.data or 1000, "reason": frame.extra or ""}
            await exchange.send({"type": "websocket.close", **close})
