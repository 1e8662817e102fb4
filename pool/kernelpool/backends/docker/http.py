"""As much of HTTP/1.1 as the Docker API needs: one request a connection."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from typing import Any

from ..link import Link

_MAX_LINE = 64 * 1024
_MAX_HEADERS = 100


class Response:
    """Its methods raise OSError if the connection breaks, and ValueError if it is not HTTP."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.status = 0
        self.headers: dict[str, str] = {}
        self.body = b""
        self.data: Any = None
        self.unread = b""  # after an upgrade, the first bytes of the new protocol

    async def read_head(self) -> None:
        version, _, rest = (await self._line()).partition(" ")
        if not version.startswith("HTTP/1."):
            raise ValueError("the answer is not HTTP")
        self.status = int(rest[:3])
        for _count in range(_MAX_HEADERS):
            name, _, value = (await self._line()).partition(":")
            if not name:
                return
            self.headers[name.lower()] = value.strip()
        raise ValueError("the answer has too many headers")

    async def read_body(self) -> None:
        self.body = b"".join([piece async for piece in self.pieces()])

    async def pieces(self) -> AsyncIterator[bytes]:
        if self.status in (204, 304):
            return
        if self.headers.get("transfer-encoding") == "chunked":
            while size := int((await self._line()).partition(";")[0], 16):
                yield await self._exactly(size)
                await self._line()
        elif "content-length" in self.headers:
            yield await self._exactly(int(self.headers["content-length"]))
        else:
            yield self.unread
            while piece := await self.link.read():
                yield piece

    async def _line(self) -> str:
        while b"\r\n" not in self.unread:
            if len(self.unread) > _MAX_LINE:
                raise ValueError("the answer is not HTTP")
            await self._fill()
        line, _, self.unread = self.unread.partition(b"\r\n")
        return line.decode("latin-1")

    async def _exactly(self, size: int) -> bytes:
        while len(self.unread) < size:
            await self._fill()
        data, self.unread = self.unread[:size], self.unread[size:]
        return data

    async def _fill(self) -> None:
        if not (data := await self.link.read()):
            raise ConnectionResetError("it closed the connection")
        self.unread += data


def encode_request(method: str, target: str, headers: Mapping[str, str], body: bytes) -> bytes:
    lines = [f"{method} {target} HTTP/1.1", f"Content-Length: {len(body)}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode() + body
