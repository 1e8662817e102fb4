"""The Model Context Protocol at /mcp. stdio.py serves the same tools to one client."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import weakref
from collections.abc import AsyncIterator

import anyio
from anyio.abc import TaskStatus
from mcp import types
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ...config import check_key
from ...session import LocalSession
from ...tasks import settled
from ...text import one_line
from .. import request_id
from ..frontend import MAX_BODY, Frontend, tenant_of
from ..problems import Json, Problem, problem_of
from ..service import Service
from ..tenant import Tenant
from .chats import LINK_SECONDS, MakeLink, session_key
from .replies import JsonUnlessProgress
from .server import Context, Conversation, new_server

CONNECTION_HEADER = "mcp-session-id"
DAY = 86_400


def frontend(service: Service) -> Frontend:
    endpoint = _Endpoint(service)
    return Frontend(
        app=endpoint,
        paths=("/mcp",),
        render=_render,
        lifespan=endpoint.lifespan,
        before_close=endpoint.end_connections,
    )


class _Endpoint:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._of_connections: weakref.WeakSet[LocalSession] = weakref.WeakSet()
        # One each, so that a connection's id means nothing under another tenant's token.
        self._managers: dict[Tenant, StreamableHTTPSessionManager] = {}
        self._starting = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        failure = None
        async with anyio.create_task_group() as self._running:
            try:
                yield
            except Exception as error:  # which the task group would wrap in a group of errors
                failure = error
            finally:
                self._running.cancel_scope.cancel()
                _end_stream_watcher()
        if failure:
            raise failure

    async def _manager_of(self, tenant: Tenant) -> StreamableHTTPSessionManager:
        """It starts on first use, as a reload can add tenants."""
        async with self._starting:
            if tenant not in self._managers:
                self._managers[tenant] = await self._running.start(self._run_manager, tenant)
        return self._managers[tenant]

    async def _run_manager(
        self, tenant: Tenant, task_status: TaskStatus[StreamableHTTPSessionManager]
    ) -> None:
        # A connection outlasts its sandbox, so that its next result can say what was lost.
        idle = max(2 * (self._service.settings.idle_timeout or DAY), 1800)
        service = self._service
        links = self._links if service.session_header or service.signer.public_url else None
        server = new_server(service.pool, self._conversation, tenant.group, links)
        manager = StreamableHTTPSessionManager(
            server, session_idle_timeout=idle, max_request_body_size=MAX_BODY
        )
        async with manager.run():
            task_status.started(manager)
            await anyio.sleep_forever()

    async def end_connections(self) -> None:
        """No connection outlasts the service, so in the store nobody could wake their sessions."""
        await asyncio.gather(*(s.close() for s in self._of_connections), return_exceptions=True)

    def _conversation(self, context: Context, timeout: float | None) -> Conversation:
        request = context.request
        assert isinstance(request, Request)
        request_id.resume(request.scope)
        tenant_of(request).check_timeout(timeout)

        async def lease() -> LocalSession:
            if header := self._service.session_header:
                return await tenant_of(request).find_or_lease(session_key(request, header))
            if name := request.query_params.get("session"):
                return await tenant_of(request).find_or_lease(name)
            session = await tenant_of(request).lease(_connection_key(request))
            self._of_connections.add(session)
            return session

        return lease

    def _links(self, context: Context) -> MakeLink:
        request, signer = context.request, self._service.signer
        assert isinstance(request, Request)
        return functools.partial(signer.url, request, tenant_of(request), seconds=LINK_SECONDS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].rstrip("/") != "/mcp":
            raise Problem(404, "MCP is served at /mcp, over Streamable HTTP.")
        request = Request(scope, receive)
        version = request.headers.get("mcp-protocol-version")
        if (key := request.query_params.get("session")) is not None:
            try:
                check_key(key)
            except ValueError as error:
                raise problem_of(error) from None
        elif (
            version not in (None, *HANDSHAKE_PROTOCOL_VERSIONS) and not self._service.session_header
        ):
            refusal = await _ask_for_handshake(request, str(version))
            await refusal(scope, receive, send)
            return
        await (self._listen if request.method == "GET" else self._exchange)(request, send)

    async def _exchange(self, request: Request, send: Send) -> None:
        tenant, key = tenant_of(request), _connection_key(request)

        async def watch(message: Message) -> None:
            signed_off = request.method == "DELETE" and message.get("status") == 200
            if signed_off and (session := await tenant.get(key)):
                await session.close()
            await send(message)

        reply = JsonUnlessProgress(request.scope, watch)
        manager = await self._manager_of(tenant)
        await manager.handle_request(reply.scope, request.receive, reply.send)

    async def _listen(self, request: Request, send: Send) -> None:
        """The stream that keeps a connection alive. It must not keep the service from stopping."""
        manager, is_open = await self._manager_of(tenant_of(request)), False

        async def watch(message: Message) -> None:
            nonlocal is_open
            is_open = message.get("more_body", message["type"] == "http.response.start")
            await send(message)

        stream = asyncio.create_task(manager.handle_request(request.scope, request.receive, watch))
        try:
            while not await settled(stream, 1):
                if self._service.draining:
                    stream.cancel()
        finally:
            stream.cancel()
        if is_open:
            await send({"type": "http.response.body"})
        if not stream.cancelled():
            stream.result()


def _end_stream_watcher() -> None:
    """The SDK's sse-starlette leaves a task that polls for a signal, which uvicorn never gets."""
    for task in asyncio.all_tasks():
        if getattr(task.get_coro(), "__name__", "") == "_shutdown_watcher":
            task.cancel()


def _connection_key(request: Request) -> str:
    """Keys reach the log, and a connection's id should not."""
    id = request.headers.get(CONNECTION_HEADER, "")
    return f"mcp-{hashlib.sha256(id.encode()).hexdigest()[:24]}"


async def _ask_for_handshake(request: Request, version: str) -> Response:
    """From 2026-07-28 on, nothing in a request tells one client of a token from another.

    This is the protocol's own way to say so. A client then falls back on `initialize`.
    """
    try:
        id = (await request.json())["id"]
    except Problem:
        raise
    except Exception:
        id = None
    error = {
        "code": types.UNSUPPORTED_PROTOCOL_VERSION,
        "message": "This protocol version cannot keep conversations apart. Connect with "
        "`initialize`, or name the conversation in the URL: /mcp?session=KEY.",
        "data": {"supported": HANDSHAKE_PROTOCOL_VERSIONS, "requested": one_line(version, 40)},
    }
    return Json(
        {"jsonrpc": "2.0", "id": id if type(id) in (str, int) else None, "error": error}, 400
    )


def _render(problem: Problem) -> Response:
    error = {"code": types.INVALID_REQUEST, "message": problem.message}
    return Json(
        {"jsonrpc": "2.0", "id": None, "error": error}, problem.status_code, problem.headers
    )
