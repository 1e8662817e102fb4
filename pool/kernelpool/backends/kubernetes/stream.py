"""The stdin, stdout and stderr of an exec, which share one websocket."""

from __future__ import annotations

import asyncio
from contextlib import suppress

import aiohttp

from ...tasks import within

_STDIN, _STDOUT, _STDERR = b"\0", b"\1", b"\2"
_KEPT_STDERR = 4096
_PIECE = 256 * 1024  # so that a ping never queues behind a large message


class Stream:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self.stderr = b""
        self.ended = False
        self._socket = socket
        self._unsent: asyncio.Queue[bytes] = asyncio.Queue()
        self._sender = asyncio.ensure_future(self._send())

    @property
    def went_silent(self) -> bool:
        """Whether it ended because a ping got no answer."""
        return isinstance(self._socket.exception(), aiohttp.ServerTimeoutError)

    async def read(self) -> bytes:
        while not self.ended:
            try:
                message = await self._socket.receive()
            except (aiohttp.ClientError, OSError):  # it could not answer a ping
                break
            if message.type is not aiohttp.WSMsgType.BINARY:
                break
            channel, data = message.data[:1], bytes(message.data[1:])
            if channel == _STDOUT and data:
                return data
            if channel == _STDERR:
                self.stderr = (self.stderr + data)[-_KEPT_STDERR:]
                await asyncio.sleep(0)  # a flood must not keep the loop from its timers
        self.ended = True
        return b""

    def write(self, data: bytes) -> None:
        if not self._sender.done():
            for start in range(0, len(data), _PIECE):
                self._unsent.put_nowait(_STDIN + data[start : start + _PIECE])

    async def _send(self) -> None:
        with suppress(aiohttp.ClientError, OSError):  # `read` will tell
            while True:
                await self._socket.send_bytes(await self._unsent.get())

    async def close(self) -> None:
        self.ended = True
        self._sender.cancel()
        # If it is cancelled, aiohttp drops the connection without the closing handshake.
        with suppress(asyncio.TimeoutError):
            await within(self._socket.close(), 1)
