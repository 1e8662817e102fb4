"""One sandbox's HTTP proxy. The host decides, resolves, and connects to the address it checked."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

import h11

from ..allowlist import Allowlist, as_address, as_name
from ..backends.threads import in_daemon_thread
from ..kernel_image.guest.frames import TUNNEL_CHUNK
from ..limits import format_size
from ..text import listing, one_line
from .tunnels import Tunnel

CONNECT_SECONDS = 15
_LEAST_CHARGE = 512  # a stream of single bytes must use up the cap too
_HOP_BY_HOP = (
    b"connection",
    b"keep-alive",
    b"upgrade",
    b"proxy-connection",
    b"proxy-authorization",
)

log = logging.getLogger("kernelpool.egress")

Read = Callable[[], Awaitable[bytes]]
Write = Callable[[bytes], Awaitable[None]]


class _Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Proxy:
    def __init__(self, allowlist: Allowlist, cap: int, sandbox: str, told: dict[str, None]) -> None:
        """What the model should hear of refusals is put in `told`."""
        self._allowlist = allowlist
        self._cap = self._bytes_left = cap
        self._sandbox = sandbox
        self._told = told

    async def serve(self, tunnel: Tunnel) -> None:
        inner = h11.Connection(h11.SERVER, max_incomplete_event_size=32768)
        try:
            request = await _next(inner, tunnel.read)
            if isinstance(request, h11.Request):
                await self._handle(request, inner, tunnel)
        except h11.ProtocolError:
            await _refuse(
                inner, tunnel, _Refusal(400, "That is not HTTP that the proxy can carry.")
            )
        except _Refusal as refusal:
            if len(self._told) < 3:
                self._told[str(refusal)] = None
            await _refuse(inner, tunnel, refusal)
        except OSError:
            await _refuse(inner, tunnel, _Refusal(502, "The connection to the host broke."))

    async def _handle(self, request: h11.Request, inner: h11.Connection, tunnel: Tunnel) -> None:
        host, port, authority, path = _destination(request)
        reader, writer = await self._connect(host, port)

        async def read() -> bytes:
            return self._charged(await reader.read(TUNNEL_CHUNK))

        async def write(data: bytes) -> None:
            writer.write(self._charged(data))
            await writer.drain()

        try:
            if request.method == b"CONNECT":
                await _next(inner, tunnel.read)  # the request's end
                await tunnel.write(inner.send(h11.Response(status_code=200, headers=[])))
                await _both(
                    _send(inner.trailing_data[0], tunnel, write, writer), _copy(read, tunnel)
                )
            else:
                # The Host header is the name that was checked, whatever the cell wrote in it.
                headers = [(b"host", authority.encode()), *_end_to_end(request, b"host")]
                outer = h11.Connection(h11.CLIENT)
                await write(
                    outer.send(h11.Request(method=request.method, target=path, headers=headers))
                )
                await _both(
                    _relay(inner, tunnel.read, outer, write),
                    _relay(outer, read, inner, tunnel.write),
                )
        finally:
            writer.transport.abort()

    def _charged(self, data: bytes) -> bytes:
        self._bytes_left -= max(len(data), _LEAST_CHARGE)
        if self._bytes_left < 0:
            log.info("sandbox %s has used up its traffic", self._sandbox)
            raise _Refusal(429, f"This sandbox has used its {format_size(self._cap)} of traffic.")
        return data

    def _blocked(self, place: str, why: str) -> _Refusal:
        log.info("blocked %s for sandbox %s: %s", place, self._sandbox, why)
        allowed = listing(list(self._allowlist.entries), 20)
        return _Refusal(403, f"The sandbox blocked {place}: {why}. Allowed hosts: {allowed}.")

    async def _connect(
        self, host: str, port: int
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        place = f"{one_line(f'[{host}]' if ':' in host else host, 100)}:{port}"
        if not self._allowlist.allows(host, port):
            raise self._blocked(place, "it is not an allowed host")
        self._charged(b"")
        try:
            found = await asyncio.wait_for(resolve(as_name(host) or host, port), CONNECT_SECONDS)
        except (OSError, asyncio.TimeoutError):
            log.info("allowed %s for sandbox %s, but it has no address", place, self._sandbox)
            raise _Refusal(
                502, f"{place} is allowed, but its name could not be resolved."
            ) from None
        addresses = [
            text
            for text in found
            if (address := as_address(text)) and self._allowlist.allows_address(host, address, port)
        ]
        if not addresses:
            raise self._blocked(place, "it leads to a private address that is not listed")
        for text in addresses[:4]:
            log.info("allowed %s at %s for sandbox %s", place, text, self._sandbox)
            with contextlib.suppress(OSError, asyncio.TimeoutError):
                opening = asyncio.open_connection(text, port, flags=socket.AI_NUMERICHOST)
                return await asyncio.wait_for(opening, CONNECT_SECONDS)
        raise _Refusal(502, f"{place} is allowed, but did not accept the connection.")


async def resolve(host: str, port: int) -> list[str]:
    if as_address(host):
        return [host]
    # Not on the loop's executor, which one sandbox could fill with look-ups that hang.
    found = await in_daemon_thread(lambda: socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def _destination(request: h11.Request) -> tuple[str, int, str, str]:
    """The host, the port, both as the request spells them, and the path."""
    target, is_tunnel = request.target.decode("ascii", "replace"), request.method == b"CONNECT"
    with contextlib.suppress(ValueError):
        url = urlsplit(f"http://{target}" if is_tunnel else target)
        if url.scheme == "http" and url.hostname and (url.port or not is_tunnel):
            path = (url.path or "/") + (f"?{url.query}" if url.query else "")
            return url.hostname, url.port or 80, url.netloc.rpartition("@")[2], path
    raise _Refusal(400, "The sandbox's proxy carries http:// requests and CONNECT only.")


def _end_to_end(message: h11.Request | h11.Response, *also: bytes) -> list[tuple[bytes, bytes]]:
    """With `Connection: close`: one request a connection, so that each one is checked."""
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


async def _send(first: bytes, tunnel: Tunnel, write: Write, writer: asyncio.StreamWriter) -> None:
    await write(first)
    while data := await tunnel.read():
        await write(data)
    writer.write_eof()


async def _copy(read: Read, tunnel: Tunnel) -> None:
    while data := await read():
        await tunnel.write(data)


async def _both(outward: Awaitable[None], inward: Awaitable[None]) -> None:
    """Until the answer has ended. A server may answer, and hang up, before it has read all."""
    sending, receiving = asyncio.ensure_future(outward), asyncio.ensure_future(inward)
    try:
        await asyncio.wait([sending, receiving], return_when=asyncio.FIRST_COMPLETED)
        if sending.done() and not isinstance(sending.exception(), OSError):
            sending.result()
        await receiving
    finally:
        for task in (sending, receiving):
            task.cancel()
            task.add_done_callback(lambda done: done.cancelled() or done.exception())


async def _refuse(inner: h11.Connection, tunnel: Tunnel, refusal: _Refusal) -> None:
    if inner.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
        return  # the answer has begun, and hanging up is all that is left
    # In the status line too: after CONNECT, that is all that a client shows.
    text = str(refusal).encode("ascii", "replace")
    head = b"HTTP/1.1 %d %s\r\nContent-Type: text/plain\r\nContent-Length: %d\r\nConnection: close"
    await tunnel.write(head % (refusal.status, text, len(text)) + b"\r\n\r\n" + text)
