"""The five ZMQ sockets of a connection file, served by a bridge."""

from __future__ import annotations

import asyncio
import functools
from collections import deque
from typing import Any

import zmq
import zmq.asyncio
from jupyter_client.session import Session

from ..limits import KIB, MIB
from ..tasks import log
from .bridge import Bridge, Packet

_KINDS = {"iopub": zmq.XPUB} | dict.fromkeys(("shell", "control", "stdin", "hb"), zmq.ROUTER)

# ZMQ bounds what it holds for a stalled client by count alone, so large messages are weighed here.
_MAX_HELD = 50_000
_MAX_HELD_BYTES = 256 * MIB
_LARGE = 4 * KIB


class Sockets:
    def __init__(self, connection: dict[str, Any]) -> None:
        self._session = Session(
            key=connection["key"].encode(),
            signature_scheme=connection.get("signature_scheme", "hmac-sha256"),
        )
        self._context = zmq.asyncio.Context()
        self._sockets = {name: self._bind(name, connection) for name in _KINDS}
        self._held: deque[tuple[zmq.MessageTracker, int]] = deque()
        self._held_bytes = 0

    def _bind(self, name: str, connection: dict[str, Any]) -> zmq.asyncio.Socket:
        socket = self._context.socket(_KINDS[name])
        socket.sndhwm = _MAX_HELD
        if name == "iopub":
            socket.xpub_verbose = 1  # tell of every subscriber, and not only the first
        else:
            socket.router_handover = 1  # a browser that reconnects keeps its identity
        if secret := connection.get("curve_secretkey"):
            socket.curve_secretkey = secret.encode()
            socket.curve_server = True
        transport, port = connection.get("transport", "tcp"), connection[f"{name}_port"]
        socket.bind(f"{transport}://{connection['ip']}{':' if transport == 'tcp' else '-'}{port}")
        return socket

    async def serve(self, bridge: Bridge) -> None:
        """Until cancelled."""
        requests = (self._receive(name, bridge) for name in ("shell", "control", "stdin"))
        await asyncio.gather(self._echo_heartbeats(), self._welcome_subscribers(bridge), *requests)

    def close(self) -> None:
        self._context.destroy(linger=500)

    def publish(self, packet: Packet) -> None:
        while self._held and self._held[0][0].done:
            self._held_bytes -= self._held.popleft()[1]
        if self._held_bytes < _MAX_HELD_BYTES or packet["msg_type"] == "status":
            self._send([packet["msg_type"].encode()], packet)

    def _send(self, route: list[bytes], packet: Packet) -> None:
        parts = [*self._session.serialize(packet, route), *packet["buffers"]]
        if (size := sum(map(len, parts))) > _LARGE:
            largest = max(range(len(parts)), key=lambda index: len(parts[index]))
            parts[largest] = frame = zmq.Frame(parts[largest], track=True, copy=False)
            assert frame.tracker
            self._held.append((frame.tracker, size))
            self._held_bytes += size
        self._sockets[packet["channel"]].send_multipart(parts, zmq.NOBLOCK)

    async def _receive(self, channel: str, bridge: Bridge) -> None:
        while True:
            parts = await self._sockets[channel].recv_multipart()
            try:
                route, signed = self._session.feed_identities(parts)
                message = self._session.deserialize(signed)
                bridge.receive(channel, message, functools.partial(self._send, route))
            except Exception as error:  # any local program can write to these ports
                log.warning("Ignored a message on the %s channel: %.200s", channel, error)
            await asyncio.sleep(0)

    async def _welcome_subscribers(self, bridge: Bridge) -> None:
        while True:
            if (await self._sockets["iopub"].recv()) == b"\x01":
                bridge.welcome("")

    async def _echo_heartbeats(self) -> None:
        socket = self._sockets["hb"]
        while True:
            await socket.send_multipart(await socket.recv_multipart())
