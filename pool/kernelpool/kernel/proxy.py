"""One sandbox's HTTP proxy. The host decides, resolves, and connects to the address it checked."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import socket
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

import h11

from ..allowlist import Allowlist, as_address, as_name
from ..backends.threads import in_daemon_thread
from ..kernel_image.guest.frames import TUNNEL_CHUNK
from ..limits import format_size
from ..tasks import settled, within
from ..text import listing, one_line
from .tunnels import Tunnel, run_in_slot

CONNECT_SECONDS = 15
LINGER_SECONDS = 5  # of silence, once the sandbox has ended its half of a connection
STALL_SECONDS = 120  # for a server to take what is sent to it
MAX_LOOKUPS = 8
_LEAST_CHARGE = 512  # a stream of single bytes must use up the cap too
_HOP_BY_HOP = (
    b"connection",
    b"keep-alive",
    b"upgrade",
    b"proxy-connection",
    b"proxy-authorization",
)

log = logging.getLogger("kernelpool.egress")

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Read = Callable[[], Awaitable[bytes]]
Write = Callable[[bytes], Awaitable[None]]


class _Rejected(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Server:
    """A connection to an allowed host. `charge` is told of all that passes, and may raise."""

    def __init__(self, streams: Streams, charge: Callable[[int], None]) -> None:
        self._reader, self._writer = streams
        self._charge = charge
        self._received = 0

    async def read(self) -> bytes:
        if data := await self._reader.read(TUNNEL_CHUNK):
            self._charge(len(data))
            self._received += len(data)
        return data

    async def write(self, data: bytes) -> None:
        if data:
            self._charge(len(data))
            self._writer.write(data)
            # A timer, as wait_for can swallow a cancellation before Python 3.12.
            stall = asyncio.get_running_loop().call_later(STALL_SECONDS, self.close)
            try:
                await self._writer.drain()
            finally:
                stall.cancel()

    def write_end(self) -> None:
        self._writer.write_eof()

    def close(self) -> None:
        self._writer.transport.abort()

    async def carry(self, outward: Awaitable[None], inward: Awaitable[None]) -> None:
        """Until the answer has ended. A server may answer, and hang up, before it has read all."""
        sending, receiving = asyncio.ensure_future(outward), asyncio.ensure_future(inward)
        try:
            await asyncio.wait([sending, receiving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done() and not isinstance(sending.exception(), OSError):
                sending.result()
            # A client that has given up looks like one that has only finished sending. Without
            # this limit, a server that never answers would keep the sandbox's slots for ever.
            before = -1
            while self._received != before:
                before = self._received
                if await settled(receiving, LINGER_SECONDS):
                    return receiving.result()
        finally:
            for task in (sending, receiving):
                task.cancel()
                task.add_done_callback(lambda done: done.cancelled() or done.exception())


class Proxy:
    def __init__(
        self, allowlist: Allowlist, cap: int, sandbox: str, refusals: dict[str, None]
    ) -> None:
        """What the model should hear of refusals is put in `refusals`."""
        self._allowlist = allowlist
        self._cap = self._bytes_left = cap
        self._sandbox = sandbox
        self._refusals = refusals
        self._lookups = asyncio.Semaphore(MAX_LOOKUPS)

    async def serve(self, tunnel: Tunnel) -> None:
        inner = h11.Connection(h11.SERVER, max_incomplete_event_size=32768)
        try:
            request = await _next(inner, tunnel.read)
            if isinstance(request, h11.Request):
                await self._handle(request, inner, tunnel)
        except _Rejected as refusal:
            if len(self._refusals) < 3:
                self._refusals[str(refusal)] = None
            await _refuse(inner, tunnel, refusal.status, str(refusal))
        except (h11.ProtocolError, OSError):
            if inner.their_state is h11.ERROR:
                self._log("blocked", "a request", "it is not HTTP")
                await _refuse(inner, tunnel, 400, "That is not HTTP that the proxy can carry.")
            else:
                await _refuse(inner, tunnel, 502, "The host hung up, or did not answer in HTTP.")
        if inner.their_state is h11.SEND_BODY:
            # Most clients read nothing until they have sent all, and a hang-up would lose them
            # the answer.
            with contextlib.suppress(asyncio.TimeoutError, h11.ProtocolError):
                await within(_discard_body(inner, tunnel), LINGER_SECONDS)

    async def _handle(self, request: h11.Request, inner: h11.Connection, tunnel: Tunnel) -> None:
        if not (destination := _destination(request)):
            self._log("blocked", "a request", "it names no http:// address")
            raise _Rejected(400, "The sandbox's proxy carries http:// requests and CONNECT only.")
        host, port, authority, path = destination
        peer = f"{one_line(f'[{host}]' if ':' in host else host, 100)}:{port}"
        streams = await self._connect(host, port, peer)
        with contextlib.closing(_Server(streams, functools.partial(self._charge, peer))) as server:
            if request.method == b"CONNECT":
                await _next(inner, tunnel.read)  # the request's end
                await tunnel.write(inner.send(h11.Response(status_code=200, headers=[])))
                outward = _send_bytes(inner.trailing_data[0], tunnel, server)
                await server.carry(outward, _copy(server.read, tunnel.write))
            else:
                # The Host header is the name that was checked, whatever the cell wrote in it.
                headers = [(b"host", authority.encode()), *_end_to_end(request, b"host")]
                outer = h11.Connection(h11.CLIENT)
                head = h11.Request(method=request.method, target=path, headers=headers)
                await server.write(outer.send(head))
                outward = _send_body(inner, tunnel, outer, server)
                await server.carry(outward, _relay(outer, server.read, inner, tunnel.write))

    def _log(self, verdict: str, peer: str, detail: str) -> None:
        log.info("%s %s for sandbox %s: %s", verdict, peer, self._sandbox, detail)

    def _charge(self, peer: str, size: int) -> None:
        self._bytes_left -= max(size, _LEAST_CHARGE)
        if self._bytes_left < 0:
            why = f"it has used its {format_size(self._cap)} of traffic"
            self._log("blocked", peer, why)
            raise _Rejected(429, f"The sandbox blocked {peer}: {why}.")

    def _blocked(self, peer: str, why: str, private: str = "") -> _Rejected:
        """`private` is for the log alone."""
        self._log("blocked", peer, why + private)
        allowed = listing(list(self._allowlist.entries), 20)
        return _Rejected(403, f"The sandbox blocked {peer}: {why}. Allowed hosts: {allowed}.")

    async def _connect(self, host: str, port: int, peer: str) -> Streams:
        if not self._allowlist.allows(host, port):
            raise self._blocked(peer, "it is not an allowed host")
        self._charge(peer, 0)
        found = [host]
        if name := as_name(host):
            try:
                lookup = run_in_slot(self._lookups, lambda: resolve(name, port))
                found = await within(lookup, CONNECT_SECONDS)
            except (OSError, asyncio.TimeoutError):
                self._log("allowed", peer, "it has no address")
                raise _Rejected(502, f"{peer} is allowed, but its name was not found.") from None
        addresses = [
            text
            for text in found
            if (address := as_address(text)) and self._allowlist.allows_address(host, address, port)
        ]
        if not addresses:
            why = "it leads to a private address that is not listed"
            raise self._blocked(peer, why, f" ({listing(found)})")
        for text in _families_first(addresses)[:4]:
            self._log("allowed", peer, f"connecting to {text}")
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                opening = asyncio.open_connection(text, port, flags=socket.AI_NUMERICHOST)
                return await within(opening, CONNECT_SECONDS)
        raise _Rejected(502, f"{peer} is allowed, but did not accept the connection.")


def _families_first(addresses: list[str]) -> list[str]:
    """The first of each family, then the rest: a host's IPv6 may be set up and lead nowhere."""
    firsts = {":" in text: text for text in reversed(addresses)}.values()
    return sorted(addresses, key=lambda text: text not in firsts)


async def resolve(host: str, port: int) -> list[str]:
    # Not on the loop's executor, which one sandbox could fill with look-ups that hang.
    found = await in_daemon_thread(lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def _destination(request: h11.Request) -> tuple[str, int, str, str] | None:
    """The host, the port, both as the request spells them, and the path."""
    target, is_tunnel = request.target.decode("ascii", "replace"), request.method == b"CONNECT"
    with contextlib.suppress(ValueError):
        url = urlsplit(f"http://{target}" if is_tunnel else target)
        if url.scheme == "http" and url.hostname and (url.port or not is_tunnel):
            path = (url.path or "/") + (f"?{url.query}" if url.query else "")
            return url.hostname, url.port or 80, url.netloc.rpartition("@")[2], path
    return None


def _end_to_end(message: h11.Request | h11.Response, *also: bytes) -> list[tuple[bytes, bytes]]:
    """With `Connection: close`: one request a connection, so that each one is checked."""
    if any(name == b"transfer-encoding" for name, _ in message.headers):
        also += (b"content-length",)  # the next reader might believe this one instead
    kept = [h for h in message.headers.raw_items() if h[0].lower() not in (*_HOP_BY_HOP, *also)]
    return [*kept, (b"Connection", b"close")]


async def _next(connection: h11.Connection, read: Read) -> object:
    while (event := connection.next_event()) is h11.NEED_DATA:
        connection.receive_data(await read())
    return event


async def _relay(source: h11.Connection, read: Read, sink: h11.Connection, write: Write) -> None:
    """One message. h11 frames it anew, so neither end can slip a second one past the proxy."""
    while True:
        event = await _next(source, read)
        if isinstance(event, h11.Response):
            headers = _end_to_end(event)
            event = h11.Response(
                status_code=event.status_code, reason=event.reason, headers=headers
            )
        elif isinstance(event, h11.EndOfMessage):
            event = h11.EndOfMessage()
        elif not isinstance(event, h11.Data | h11.InformationalResponse):
            raise ConnectionError
        await write(sink.send(event))
        if isinstance(event, h11.EndOfMessage):
            return
        await asyncio.sleep(0)  # one read can hold ten thousand tiny chunks


async def _send_body(
    inner: h11.Connection, tunnel: Tunnel, outer: h11.Connection, server: _Server
) -> None:
    await _relay(inner, tunnel.read, outer, server.write)
    await tunnel.read()  # the client has hung up, or sends more than its one request


async def _send_bytes(first: bytes, tunnel: Tunnel, server: _Server) -> None:
    await server.write(first)
    await _copy(tunnel.read, server.write)
    server.write_end()


async def _copy(read: Read, write: Write) -> None:
    while data := await read():
        await write(data)


async def _discard_body(inner: h11.Connection, tunnel: Tunnel) -> None:
    while isinstance(await _next(inner, tunnel.read), h11.Data):
        await asyncio.sleep(0)


async def _refuse(inner: h11.Connection, tunnel: Tunnel, status: int, message: str) -> None:
    if inner.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
        return  # the answer has begun, and hanging up is all that is left
    # In the status line too: after CONNECT, that is all that a client shows.
    text = message.encode("ascii", "replace")
    head = b"HTTP/1.1 %d %s\r\nContent-Type: text/plain\r\nContent-Length: %d\r\nConnection: close"
    await tunnel.write(head % (status, text, len(text)) + b"\r\n\r\n" + text)
