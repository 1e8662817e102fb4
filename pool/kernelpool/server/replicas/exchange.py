"""One request, which may be offered to several replicas before one of them takes it."""

from __future__ import annotations

from starlette.types import Message, Receive, Scope, Send

from ..frontend import MAX_BODY
from .hops import Hop

HOP = "kernelpool.hop"
SERVED_BY = "kernelpool.served_by"  # the tag of the replica that a request was passed to


class Exchange:
    """It keeps the start of a request's body, so that the request can begin again."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, self.send = scope, send
        self.hop: Hop = scope.get(HOP, Hop())
        self.can_rewind = True
        self._path: str = scope["path"]
        self._receive = receive
        self._kept: list[Message] = []
        self._position = self._size = 0

    def rewind(self) -> None:
        self._position, self.scope["path"] = 0, self._path

    async def receive(self) -> Message:
        if self._position < len(self._kept):
            self._position += 1
            return self._kept[self._position - 1]
        message = await self._receive()
        self._size += len(message.get("body", b""))
        if self._size > MAX_BODY or message["type"] == "websocket.receive":
            self.can_rewind, self._kept = False, []
        if self.can_rewind:
            self._kept.append(message)
        self._position = len(self._kept)
        return message
