"""The service as a process: what it says as it starts, and how signals stop it."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import signal
import socket
import sys

from ..wire import url_of
from .logs import log
from .reloading import Reloader
from .runner import drain, serving
from .service import Service

_OPEN_FILES = 65_536


def serve_until_signalled(
    service: Service, listener: socket.socket, drain_seconds: float, reloader: Reloader
) -> None:
    """SIGTERM or Ctrl-C gives running cells `drain_seconds` to end. A second one gives none."""
    _allow_many_connections()
    asyncio.run(_serve(service, listener, drain_seconds, reloader))


async def _serve(
    service: Service, listener: socket.socket, drain_seconds: float, reloader: Reloader
) -> None:
    loop, signals = asyncio.get_running_loop(), asyncio.Semaphore(0)
    is_ready = False

    async def run() -> None:
        nonlocal is_ready
        host, port = listener.getsockname()[:2]
        log.info("starting", extra={"fields": {"host": host, "port": port}})
        async with serving(service, listener):
            is_ready = True
            _announce(service, host, port)
            watching = loop.create_task(reloader.watch())
            await signals.acquire()
            watching.cancel()
            log.info("stopping", extra={"fields": {"drain_seconds": drain_seconds}})
            waits = [loop.create_task(work) for work in (drain(service), signals.acquire())]
            await asyncio.wait(waits, timeout=drain_seconds, return_when=asyncio.FIRST_COMPLETED)
            for task in waits:
                task.cancel()

    def on_signal() -> None:
        if not is_ready and signals.locked():
            running.cancel()  # only once: closing the half-open pool must not be cut short
        signals.release()

    running = loop.create_task(run())
    for number in (signal.SIGINT, signal.SIGTERM):
        try:
            loop.add_signal_handler(number, on_signal)
        except NotImplementedError:  # Windows
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(on_signal))
    if reloader.files and sys.platform != "win32":
        loop.add_signal_handler(signal.SIGHUP, reloader.ask)
    with contextlib.suppress(asyncio.CancelledError):
        await running
    log.info("stopped")


def _announce(service: Service, host: str, port: int) -> None:
    url, token = url_of(host, port, tls=bool(service.tls)), service.made_token
    log.info("serving", extra={"fields": {"host": host, "port": port}})
    # On stdout, which is not the log. A token that the operator gave is never repeated.
    lines = [f"Serving on {url}"]
    if token:
        lines += [f"Token:     {token}", f"Dashboard: {url}/#token={token}"]
    else:
        lines += [f"Dashboard: {url}/"]
    if not service.tls and not ipaddress.ip_address(host).is_loopback:
        lines += [
            f"It listens on {host} without TLS. Keep it on a private network, or give --tls-cert."
        ]
    print("\n".join(lines), flush=True)


def _allow_many_connections() -> None:
    """The usual soft limit, 256 or 1,024, would let idle connections starve the sandboxes' own."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in (_OPEN_FILES, hard, 10_240):  # the last is the most that macOS takes
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
                break
