"""Carries connections made inside the sandbox to the host, which decides what becomes of them.

Each side sends a tunnel's bytes as DATA frames, at most TUNNEL_WINDOW of them ahead of the other's
ACKs; an empty one from the guest ends its input. Each sends one CLOSE, and then the id is free.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import select
import socket
from collections import deque
from collections.abc import Callable

from . import frames
from .frames import Frame
from .reactor import Reactor

TOOLS_SOCKET = "/tmp/.kernelpool-tools"


class _Tunnel:
    def __init__(self, service: str, connection: socket.socket) -> None:
        self.service = service
        self.socket = connection
        self.fd = connection.fileno()
        self.unsent: deque[bytes] = deque()
        self.credit = frames.TUNNEL_WINDOW
        self.reading = True
        self.host_closed = False
        self.closed = False


def listen(address: str | tuple[str, int]) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET)
    listener.bind(address)
    listener.listen(128)
    listener.setblocking(False)
    return listener


class Tunnels:
    def __init__(
        self,
        listeners: dict[str, socket.socket],
        most: int,
        reactor: Reactor,
        send: Callable[[bytes], None],
    ) -> None:
        self._listeners = listeners
        self._most = most
        self._reactor = reactor
        self._send = send
        self._open: dict[int, _Tunnel] = {}
        self._ids = itertools.count(1)
        self._watch_listeners()

    def _watch_listeners(self) -> None:
        # Past the cap, connections wait in the listener's backlog. A quarter is kept for each
        # service from the other, so that idle keep-alive connections never shut the tools out.
        for service, listener in self._listeners.items():
            own = sum(tunnel.service == service for tunnel in self._open.values())
            if len(self._open) < self._most and own < self._most - self._most // 4:
                self._reactor.watch(listener.fileno(), functools.partial(self._accept, service))
            else:
                self._reactor.ignore(listener.fileno())

    def _accept(self, service: str) -> None:
        with contextlib.suppress(OSError):
            connection = self._listeners[service].accept()[0]
            connection.setblocking(False)
            id = next(self._ids)
            self._open[id] = _Tunnel(service, connection)
            self._send(frames.encode(frames.OPEN, id, {"service": service}))
            self._watch_listeners()
            self._pump(id)

    def on_frame(self, frame: Frame) -> None:
        tunnel = self._open[frame.id]
        if frame.kind == frames.DATA:
            tunnel.unsent.append(frame.body)
        elif frame.kind == frames.ACK:
            tunnel.credit += 1
        else:
            tunnel.host_closed = True
        self._pump(frame.id)

    def _pump(self, id: int) -> None:
        tunnel = self._open[id]
        if not tunnel.closed:
            try:
                self._write(id, tunnel)
                self._read(id, tunnel)
                done = tunnel.host_closed and not tunnel.unsent
            except OSError:
                done = True
            self._reactor.ignore(tunnel.fd)
            events = select.POLLOUT if tunnel.unsent else 0
            if tunnel.reading and tunnel.credit:
                events |= select.POLLIN
            if done:
                tunnel.closed = True
                tunnel.socket.close()
                self._send(frames.encode(frames.CLOSE, id))
            elif events:
                self._reactor.watch(tunnel.fd, functools.partial(self._pump, id), events)
        if tunnel.closed and tunnel.host_closed:
            del self._open[id]
            self._watch_listeners()

    def _write(self, id: int, tunnel: _Tunnel) -> None:
        with contextlib.suppress(BlockingIOError):
            while tunnel.unsent:
                data = tunnel.unsent[0]
                tunnel.unsent[0] = data[tunnel.socket.send(data) :]
                if not tunnel.unsent[0]:
                    tunnel.unsent.popleft()
                    self._send(frames.encode(frames.ACK, id))

    def _read(self, id: int, tunnel: _Tunnel) -> None:
        with contextlib.suppress(BlockingIOError):
            while tunnel.reading and tunnel.credit:
                data = tunnel.socket.recv(frames.TUNNEL_CHUNK)
                tunnel.reading, tunnel.credit = bool(data), tunnel.credit - 1
                self._send(frames.encode(frames.DATA, id, body=data))
