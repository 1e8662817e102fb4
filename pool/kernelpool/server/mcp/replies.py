"""A POST's reply is plain JSON, unless progress has to be sent before it."""

from __future__ import annotations

import json

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Message, Scope, Send

from ...wire import EVENTS

_JSON = "application/json"


class JsonUnlessProgress:
    """Stands between the SDK, which has one mode for all calls, and the client.

    The SDK writes each event in one piece. This holds its headers back until the first that is not
    a ping, and if that is the response already, sends it by itself.
    """

    def __init__(self, scope: Scope, send: Send) -> None:
        self._send = send
        self._start: Message | None = None
        self._answered = False
        accepted = Headers(scope=scope).get("accept", "")
        self._only_json = _JSON in accepted and EVENTS not in accepted
        self.scope = dict(scope)
        if self._only_json:  # which the SDK would refuse
            MutableHeaders(scope=self.scope)["accept"] = f"{_JSON}, {EVENTS}"

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if Headers(raw=message["headers"]).get("content-type", "").startswith(EVENTS):
                self._start = message
            else:
                await self._send(message)
        elif self._start:
            await self._on_first_event(self._start, message)
        elif not self._answered:
            await self._send(message)

    async def _on_first_event(self, start: Message, message: Message) -> None:
        lines = message.get("body", b"").splitlines()
        data = b"".join(line[5:] for line in lines if line.startswith(b"data:")).strip()
        if data and "method" not in json.loads(data):
            await self._answer(start, 200, data)
        elif data and not self._only_json:
            self._start = None
            await self._send(start)
            await self._send(message)
        elif not message.get("more_body"):
            error = {"code": -32600, "message": "The connection ended before the call did."}
            ended = {"jsonrpc": "2.0", "id": None, "error": error}
            await self._answer(start, 404, json.dumps(ended).encode())

    async def _answer(self, start: Message, status: int, body: bytes) -> None:
        self._start, self._answered = None, True
        headers = MutableHeaders(raw=list(start["headers"]))
        headers.update({"content-type": _JSON, "content-length": str(len(body))})
        await self._send({"type": "http.response.start", "status": status, "headers": headers.raw})
        await self._send({"type": "http.response.body", "body": body})
