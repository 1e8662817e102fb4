"""The Model Context Protocol at /mcp. stdio.py serves the same tools to one client."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import weakref
from collections.abc import AsyncIterator
from typing import Any

import anyio
import pydantic_core
from anyio.abc import TaskStatus
from mcp import types
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ...config import check_key
from ...errors import KeyInUse
from ...session import LocalSession
from ...tasks import settled
from ...text import one_line
from ...wire import EVENTS
from .. import request_id
from ..frontend import FAILURE, MAX_BODY, Frontend, tenant_of
from ..problems import Json, Problem, problem_of
from ..service import Service
from ..tenant import Tenant
from ..v1.streams import StreamedResponse, Write
from . import connections
from .chats import LINK_SECONDS, MakeLink, session_key
from .replies import JsonUnlessProgress
from .server import Context, Conversation, new_server

_CANCELLED = "kernelpool.mcp_cancelled"  # a future, in the scope of a connection's call
_ORIGINAL = "kernelpool.mcp_scope"  # the SDK gets a copy of the scope that the router reads


def frontend(service: Service) -> Frontend:
    endpoint = _Endpoint(service)
    return Frontend(
        app=endpoint,
        paths=("/mcp",),
        session_of=endpoint.session_of,
        render=_render,
        lifespan=endpoint.lifespan,
        before_close=endpoint.end_connections,
    )


class _Endpoint:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._of_connections: weakref.WeakSet[LocalSession] = weakref.WeakSet()
        self._connections = connections.Connections(service)
        # One each, as the tools' description holds the tenant's limits.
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
        service = self._service
        links = self._links if service.session_header or service.signer.public_url else None
        server = new_server(service.pool, self._conversation, tenant.group, links)
        manager = StreamableHTTPSessionManager(
            server, stateless=True, max_request_body_size=MAX_BODY
        )
        async with manager.run():
            task_status.started(manager)
            await anyio.sleep_forever()

    async def end_connections(self) -> None:
        """A lone service's end with it, so in the store nobody could wake their sessions."""
        await asyncio.gather(*(s.close() for s in self._of_connections), return_exceptions=True)

    def _given_name(self, request: HTTPConnection) -> str | None:
        """That of the session, unless it is the connection's own."""
        if header := self._service.session_header:
            return session_key(request, header)
        name = request.query_params.get("session")
        return None if name is None else check_key(name)

    async def session_of(self, request: HTTPConnection) -> str | None:
        """Every message goes where the calls go, so that a cancellation finds its call."""
        if request.scope.get("method") not in ("POST", "DELETE"):
            return None
        with contextlib.suppress(ValueError):  # which a call then reports
            if name := self._given_name(request):
                return name
        return connections.key_of(request) if connections.HEADER in request.headers else None

    def _conversation(self, context: Context, timeout: float | None) -> Conversation:
        request, task = context.request, asyncio.current_task()
        assert isinstance(request, Request)
        assert task
        request_id.resume(request.scope)
        tenant_of(request).check_timeout(timeout)
        if cancelled := request.scope.get(_CANCELLED):
            cancelled.add_done_callback(lambda _: task.cancel())
        return functools.partial(self._lease, request)

    async def _lease(self, request: Request) -> LocalSession:
        tenant, replicas = tenant_of(request), self._service.replicas
        try:
            if name := self._given_name(request):
                session = await tenant.find_or_lease(name)
            else:
                await self._connections.check(request)
                session = await tenant.lease(connections.key_of(request))
                if not replicas:
                    self._of_connections.add(session)
            if replicas:  # only here is it certain that nothing has run, if another has the key
                with session.in_use():
                    await session.resume()
        except KeyInUse as error:
            request.scope[_ORIGINAL][FAILURE] = error
            raise
        except Problem as problem:
            raise ValueError(problem.message) from None
        return session

    def _links(self, context: Context) -> MakeLink:
        request, signer = context.request, self._service.signer
        assert isinstance(request, Request)
        return functools.partial(signer.url, request, tenant_of(request), seconds=LINK_SECONDS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"].rstrip("/") != "/mcp":
            raise Problem(404, "MCP is served at /mcp, over Streamable HTTP.")
        request = Request(scope, receive)
        version, scope[_ORIGINAL] = request.headers.get("mcp-protocol-version"), scope
        if (key := request.query_params.get("session")) is not None:
            try:
                check_key(key)
            except ValueError as error:
                raise problem_of(error) from None
        try:
            if version in (None, *HANDSHAKE_PROTOCOL_VERSIONS):
                await self._serve_connection(request, send)
            elif key or self._service.session_header:
                await self._exchange(request, receive, send)
            else:
                await (await _ask_for_handshake(request, str(version)))(scope, receive, send)
        finally:
            del scope[_ORIGINAL]

    async def _exchange(self, request: Request, receive: Receive, send: Send) -> None:
        reply = JsonUnlessProgress(request.scope, send)
        manager = await self._manager_of(tenant_of(request))
        await manager.handle_request(reply.scope, receive, reply.send)

    async def _serve_connection(self, request: Request, send: Send) -> None:
        if request.method == "POST":
            return await self._post(request, send)
        # Nothing is ever sent on a GET's stream, and it would hold up a replica that passed it on.
        allowed = ("POST", "DELETE") if self._service.replicas else ("GET", "POST", "DELETE")
        if request.method not in allowed:
            raise Problem(405, "Method Not Allowed", headers={"Allow": ", ".join(allowed)})
        id = await self._connections.check(request)
        if request.method == "GET":
            response: Response = StreamedResponse(
                functools.partial(self._stay_open, id), EVENTS, ping=b":\n\n"
            )
        else:
            if session := await tenant_of(request).get(connections.key_of(request)):
                try:
                    await session.close()
                except KeyInUse as error:
                    request.scope[FAILURE] = error
                    await _render(problem_of(error))(request.scope, request.receive, send)
                    return None
            self._connections.end(id)
            response = Response()
        return await response(request.scope, request.receive, send)

    async def _stay_open(self, id: str, write: Write) -> None:
        """It must not keep the service from stopping."""
        with self._connections.call(id, None) as ended:
            while not (await settled(ended, 1) or self._service.draining):
                pass

    async def _post(self, request: Request, send: Send) -> None:
        unread = [await request.body()]
        message = _parsed(unread[0])
        if message.get("method") == "initialize" and connections.HEADER not in request.headers:
            id = await self._connections.new_id(request)
        else:
            id = await self._connections.check(request)
        match message:
            case {"method": "notifications/cancelled", "params": {"requestId": call}}:
                self._connections.cancel(id, str(call))

        async def receive() -> Message:
            """In these versions, hanging up cancels nothing."""
            if not unread:
                await asyncio.Future()
            return {"type": "http.request", "body": unread.pop()}

        async def send_with_id(reply: Message) -> None:
            if reply["type"] == "http.response.start" and reply["status"] < 400:
                MutableHeaders(scope=reply)[connections.HEADER] = id
            await send(reply)

        with self._connections.call(id, str(message.get("id"))) as request.scope[_CANCELLED]:
            await self._exchange(request, receive, send_with_id)


def _parsed(body: bytes) -> dict[str, Any]:
    """The SDK says what is wrong with one that is malformed."""
    with contextlib.suppress(ValueError):
        if isinstance(message := pydantic_core.from_json(body), dict):
            return message
    return {}


def _end_stream_watcher() -> None:
    """The SDK's sse-starlette leaves a task that polls for a signal, which uvicorn never gets."""
    for task in asyncio.all_tasks():
        if getattr(task.get_coro(), "__name__", "") == "_shutdown_watcher":
            task.cancel()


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
