"""HTTP/1.1 over a Link: one request a connection."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from typing import Any

import h11

from ..link import Link


class Response:
    """Its methods raise OSError if the connection breaks, and ValueError if it is not HTTP."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.status = 0
        self.headers: dict[str, str] = {}
        self.body = b""
        self.data: Any = None
        self.unread = b""  # after an upgrade, the first bytes of the new protocol
        self._http = h11.Connection(h11.CLIENT)

    async def send(self, method: str, target: str, headers: Mapping[str, str], body: bytes) -> None:
        """Send the request, and read the head of its answer."""
        fields = [*headers.items(), ("Content-Length", str(len(body)))]
        try:
            request = h11.Request(method=method, target=target, headers=fields)
        except h11.LocalProtocolError as error:
            raise ValueError(error) from error
        events = (request, h11.Data(body), h11.EndOfMessage())
        self.link.write(b"".join(self._http.send(event) or b"" for event in events))
        while self._http.their_state is h11.SEND_RESPONSE:
            head = await self._next_event()
        self.status = head.status_code
        self.headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        self.unread = self._http.trailing_data[0]

    async def read_body(self) -> None:
        self.body = b"".join([piece async for piece in self.pieces()])

    async def pieces(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self._next_event(), h11.Data):
            yield event.data

    async def _next_event(self) -> Any:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self.link.read())
        except h11.RemoteProtocolError as error:
            if self._http.trailing_data[1]:
                raise ConnectionResetError("it closed the connection") from error
            raise ValueError("the answer is not HTTP") from error
        return event
