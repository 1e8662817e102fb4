"""Listening, and stopping in order."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import selectors
import socket
from collections.abc import AsyncIterator, Iterator

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..tasks import settled
from ..wire import socket_options
from .app import create_app
from .frontend import CLOSE, MAX_BODY
from .logs import log_events
from .service import Service

KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, so that they close first
PING_SECONDS = 20  # proxies cut a websocket that is silent
SHUTDOWN_SECONDS = 5  # for the last replies to be read
_UNUSED_SECONDS = 2


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port < 65536:
        raise ValueError(f"port={port} must be from 1 to 65535, or 0 for any that is free.")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code) if code > 0 else "no such host"
        message = f"Cannot listen on {host}:{port}: {cause}. Give another --host or --port."
        raise ValueError(message) from None
    for option in socket_options():  # connections inherit them
        listener.setsockopt(*option)
    return listener


class _Http(H11Protocol):
    """h11 bounds the size of a request's head, which comes before any token is seen. This bounds
    its time: uvicorn's own clock starts only after a reply, and stops at the next byte."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {CLOSE: transport.close}
        self._watch(object())

    def _watch(self, idle_after: object) -> None:
        if self.transport.get_protocol() is not self:  # it has become a websocket
            return
        if idle_after is self.cycle:
            self.transport.close()
        is_idle = not self.cycle or self.cycle.response_complete
        last = self.cycle if is_idle else object()
        self._timer = self.loop.call_later(KEEP_ALIVE_SECONDS, self._watch, last)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would cut websockets at once, and the cells that run through them

    async def stop_listening(self, listener: socket.socket) -> None:
        """A connection that waits to be accepted would be reset, with its request already sent."""
        with selectors.DefaultSelector() as waiting:
            waiting.register(listener, selectors.EVENT_READ)
            while waiting.select(0):
                await asyncio.sleep(0)
        for each in self.servers:
            each.close()
        # Closing a kept connection could meet a balancer's next request on it, which is then lost.
        # Each reply now closes its own, so wait for as long as they are being used up.
        state, served = self.server_state, -1
        while served != state.total_requests and any(type(c) is _Http for c in state.connections):
            served = state.total_requests
            await asyncio.sleep(_UNUSED_SECONDS)


@contextlib.asynccontextmanager
async def serving(service: Service, listener: socket.socket) -> AsyncIterator[None]:
    """Serve, and open the pool meanwhile. Leaving closes the pool; `drain` first lets cells end."""
    app = create_app(service)
    log_events(service)
    config = uvicorn.Config(
        app,
        http=_Http,
        ws="websockets-sansio",
        ws_max_size=MAX_BODY,
        ws_per_message_deflate=False,
        # A blocking client answers pings only while it reads, and not while its model thinks.
        # TCP notices one that has vanished.
        ws_ping_interval=PING_SECONDS,
        ws_ping_timeout=None,
        lifespan="off",
        log_config=None,
        log_level="warning",  # below that it logs URLs, which can hold a token
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    config.load()
    config.ssl = service.tls.context if service.tls else None
    server = _Server(config)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(listener)
        stack.push_async_callback(service.pool.close)
        for frontend in app.frontends:
            await stack.enter_async_context(frontend.lifespan())
        running = asyncio.create_task(server.serve([listener]))
        service.stop_listening = functools.partial(server.stop_listening, listener)
        try:
            await service.pool.open()
            await service.tenants.open()
            if service.replicas:
                await service.replicas.open()
            service.started.set()
            yield
        finally:
            service.draining = True
            service.started.set()
            for frontend in app.frontends:
                await frontend.before_close()
            # The pool goes first, so that whoever still waits on it gets a true answer.
            await service.pool.close()
            server.should_exit = True
            if service.replicas:  # what it still passes on gets a reply before uvicorn cancels it
                await settled(running, SHUTDOWN_SECONDS - 1)
                await service.replicas.close()
            await running


async def drain(service: Service) -> None:
    """Refuse new requests, and wait until no session has a call under way.

    A replica passes them on instead, and gives up each keyed session as soon as that is idle.
    """
    service.draining = True
    await _until_quiet(service)
    if service.replicas:
        await service.replicas.withdraw()
        await service.stop_listening()
        await _until_quiet(service, forwards_too=True)


async def _until_quiet(service: Service, *, forwards_too: bool = False) -> None:
    quiet, replicas = 0, service.replicas
    while quiet < 2:  # twice: a request can be between its lease and its cell
        await asyncio.sleep(0.05)
        busy = any(session.expiry.calls for session in await service.pool.sessions())
        if replicas:
            busy |= await replicas.hand_over_idle() or (forwards_too and replicas.is_forwarding)
        quiet = 0 if busy else quiet + 1
