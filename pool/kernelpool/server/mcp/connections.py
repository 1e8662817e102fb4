"""Connections, in the protocol versions that begin with `initialize`.

An id is signed, so every replica can check it with no table of them.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import hmac
import secrets
from collections import defaultdict
from collections.abc import Iterator

from starlette.requests import HTTPConnection

from ...pool.leases import Latest
from ...tasks import resolve
from ..frontend import tenant_of
from ..problems import Problem
from ..service import Service

HEADER = "mcp-session-id"


def key_of(request: HTTPConnection) -> str:
    """Of the connection's own session. Keys reach the log, and a connection's id should not."""
    id = request.headers.get(HEADER, "")
    return f"mcp-{hashlib.sha256(id.encode()).hexdigest()[:24]}"


class Connections:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._own_secret = secrets.token_bytes(32)  # a lone service's connections end with it
        self._ended: Latest[None] = Latest()
        self._calls: dict[str, dict[asyncio.Future[None], str | None]] = defaultdict(dict)

    async def _signed(self, request: HTTPConnection, nonce: str) -> str:
        service = self._service
        secret = await service.signer.secret() if service.replicas else self._own_secret
        text = f"mcp/{tenant_of(request).id}/{nonce}".encode()
        return nonce + hmac.new(secret, text, "sha256").hexdigest()[:32]

    async def new_id(self, request: HTTPConnection) -> str:
        return await self._signed(request, secrets.token_hex(16))

    async def check(self, request: HTTPConnection) -> str:
        """The request's id. At a 404 a client connects again."""
        if not (id := request.headers.get(HEADER)):
            raise Problem(400, "The Mcp-Session-Id header is missing. Begin with `initialize`.")
        expected = await self._signed(request, id[:32])
        if not hmac.compare_digest(expected.encode(), id.encode()) or id in self._ended:
            raise Problem(404, "Session not found. Connect again with `initialize`.")
        return id

    @contextlib.contextmanager
    def call(self, id: str, request_id: str | None) -> Iterator[asyncio.Future[None]]:
        """The future is done once the client has cancelled the call, or signed off."""
        cancelled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._calls[id][cancelled] = request_id
        try:
            yield cancelled
        finally:
            del self._calls[id][cancelled]
            if not self._calls[id]:
                del self._calls[id]

    def cancel(self, id: str, request_id: str) -> None:
        for cancelled, each in self._calls.get(id, {}).items():
            if each == request_id:
                resolve(cancelled, None)

    def end(self, id: str) -> None:
        self._ended.put(id, None)
        for cancelled in self._calls.get(id, ()):
            resolve(cancelled, None)
