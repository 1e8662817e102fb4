"""The checks before every request and websocket: Host, Origin, token, and the body's size."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import ipaddress
import logging
import re
import time
from collections.abc import Sequence

import anyio
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .. import tracing
from ..errors import KernelPoolError
from ..limits import MORE_ROOM, format_size
from ..tasks import settled
from ..text import one_line
from . import request_id
from .frontend import BODY_LIMIT, TENANT, Frontend
from .precedence import Precedence
from .problems import RETRY_LATER, Json, Problem, problem_of, stopping
from .service import Service
from .tenant import Tenant

log = logging.getLogger("kernelpool.server")

BODY_GAP_SECONDS = 60.0  # seconds between two pieces of a body

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d{1,5})?", re.A)
_REPLY_HEADS = ("http.response.start", "websocket.http.response.start", "websocket.accept")
# Whatever a frontend sends, no browser sniffs it, keeps it, frames it, or runs it as a page.
_SAFE_HEADERS = (
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
    (b"referrer-policy", b"no-referrer"),
    (b"content-security-policy", b"default-src 'none'; frame-ancestors 'none'; sandbox"),
)


class Guard:
    """Plain ASGI, so a request costs no task or thread. The first frontend is the default."""

    def __init__(self, service: Service, frontends: Sequence[Frontend]) -> None:
        self.frontends = frontends
        self._service, self._replicas = service, service.replicas
        self._precedence = Precedence()
        self._paths = [
            (path, f"{path}/", frontend) for frontend in frontends for path in frontend.paths
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.monotonic(), 0
        added = (*_SAFE_HEADERS, (request_id.HEADER, request_id.begin(scope)))

        async def send_safely(message: Message) -> None:
            nonlocal status
            if message["type"] in _REPLY_HEADS:
                status, headers = message.get("status", 101), list(message.get("headers", ()))
                given = {name for name, _ in headers}
                message["headers"] = headers + [h for h in added if h[0] not in given]
                if self._replicas:
                    message["headers"] += self._replicas.reply_headers(scope)
            await send(message)

        frontend = self._frontend_for(scope["path"])
        try:
            app = await self._admit(scope, frontend)
            if scope["type"] == "http":
                scope[BODY_LIMIT] = frontend.max_body(scope)
                receive = _bounded(scope, receive)
        except (Problem, KernelPoolError) as error:
            app = frontend.render(problem_of(error))
        try:
            with tracing.continued(scope["headers"]):
                await app(scope, receive, send_safely)
        except (Problem, KernelPoolError, ClientDisconnect) as error:
            # From the router, or from `receive` in an app that has no handler for it.
            if not status:
                await frontend.render(problem_of(error))(scope, receive, send_safely)
        finally:
            _log_request(scope, status, time.monotonic() - started)

    def _frontend_for(self, path: str) -> Frontend:
        for own, below, frontend in self._paths:
            if path == own or path.startswith(below):
                return frontend
        return self.frontends[0]

    async def _admit(self, scope: Scope, frontend: Frontend) -> ASGIApp:
        headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
        if self._replicas:
            await self._replicas.accept(scope, headers)
        self._check_site(headers.get(b"host", "").lower(), headers.get(b"origin"))
        if scope["path"] in ("/healthz", "/readyz") and scope["type"] == "http":
            self._check_not_stopping()
            if scope["path"] == "/readyz":
                self._check_ready()
            return Json({"status": "ok"})
        token = None
        if frontend.needs_token:
            scope[TENANT], token = await self._authenticate(scope, headers, frontend)
        await self._service.started.wait()
        app = frontend.app
        if TENANT in scope and scope["type"] == "http":
            app = functools.partial(self._in_turn, app)
        if self._replicas and self._replicas.is_open and frontend.session_of:
            app = functools.partial(self._replicas.serve, frontend.session_of, app)
        else:
            self._check_not_stopping()
        if token and scope["type"] == "websocket":
            return functools.partial(self._until_revoked, app, token)
        return app

    async def _in_turn(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        with await self._precedence.turn(scope[TENANT]):
            await app(scope, receive, send)

    def _check_not_stopping(self) -> None:
        if self._service.draining:
            raise stopping()

    def _check_ready(self) -> None:
        """Anyone may ask, so the answer holds no cause."""
        if not self._service.started.is_set():
            message = (
                "The service is starting. A first start builds the image, which takes minutes."
            )
            raise Problem(503, message, "starting", RETRY_LATER)
        if not self._service.pool.check_ready():
            message = "Sandboxes are failing to start. The service's log says why."
            raise Problem(503, message, "backend", RETRY_LATER)

    async def _until_revoked(
        self, app: ASGIApp, token: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """A websocket shows its token once, and could go on running cells for ever."""
        serving = asyncio.ensure_future(app(scope, receive, send))
        try:
            with self._service.tenants.on_revoked(scope[TENANT], token, serving.cancel):
                await settled(serving, None)
        finally:
            serving.cancel()
        if not serving.cancelled():
            serving.result()
            return
        with contextlib.suppress(RuntimeError, OSError):  # it was closing anyway
            await send(
                {"type": "websocket.close", "code": 1008, "reason": "The token was revoked."}
            )

    def _check_site(self, host: str, origin: str | None) -> None:
        names = self._service.server_names
        name = _name_in(host)
        if name not in names and not _cannot_be_rebound(name):
            raise Problem(
                403,
                f"The Host {one_line(host, 80)!r} is not this service's. "
                "If it should be, start the service with --server-names.",
            )
        if origin is not None:
            scheme, _, site = origin.lower().partition("://")
            # A proxy may have rewritten Host, but then the operator has named the site.
            is_ours = site == host or (_name_in(site) in names and ":" not in site)
            if scheme not in ("http", "https", "ws", "wss") or not is_ours:
                raise Problem(403, f"A page at {one_line(origin, 80)!r} may not use this service.")

    async def _authenticate(
        self, scope: Scope, headers: dict[bytes, str], frontend: Frontend
    ) -> tuple[Tenant, str | None]:
        """The tenant, and its token unless it showed a credential of the frontend's own."""
        offers: list[str | None] = []
        scheme, _, token = headers.get(b"authorization", "").partition(" ")
        if scheme.lower() in ("bearer", "token"):
            offers.append(token.strip())
        if frontend.token_header:
            offers.append(headers.get(frontend.token_header.encode()))
        if frontend.token_query and scope["query_string"]:
            offers.append(HTTPConnection(scope).query_params.get(frontend.token_query))
        for offer in offers:
            if offer and (tenant := await self._service.tenants.authenticate(offer)):
                return tenant, offer
        if frontend.credential and (tenant := await frontend.credential(HTTPConnection(scope))):
            return tenant, None
        what = "The token is wrong." if any(offers) else "A token is needed."
        message = f"{what} Send the service's token as `Authorization: Bearer TOKEN`."
        raise Problem(401, message, headers={"WWW-Authenticate": "Bearer"})


def _name_in(authority: str) -> str:
    match = _AUTHORITY.fullmatch(authority)
    return match[1] or match[2] if match else ""


@functools.lru_cache(64)
def _cannot_be_rebound(name: str) -> bool:
    """A hostile page reaches a private service by pointing its own name there. It has no say
    over these."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost"
    return True


def _bounded(scope: Scope, receive: Receive) -> Receive:
    declared = int(dict(scope["headers"]).get(b"content-length", 0))

    def check(size: int) -> None:
        if max(size, declared) > (most := scope[BODY_LIMIT]):
            message = f"The request's body is over this route's {format_size(most)} limit."
            is_upload = "files" in scope["path"].split("/") and scope["method"] in ("PUT", "POST")
            raise Problem(413, message + f" For a larger file, raise {MORE_ROOM}." * is_upload)

    check(0)
    seen, more = 0, True

    async def bounded() -> Message:
        nonlocal seen, more
        if not more:
            return await receive()
        with anyio.move_on_after(BODY_GAP_SECONDS):
            message = await receive()
            seen, more = seen + len(message.get("body", b"")), message.get("more_body", False)
            check(seen)
            return message
        raise Problem(408, f"No more of the request's body came for {BODY_GAP_SECONDS:g} s.")

    return bounded


def _log_request(scope: Scope, status: int, seconds: float) -> None:
    level = logging.INFO if status >= 400 else logging.DEBUG
    if log.isEnabledFor(level):
        # The route's pattern, not the URL: a query can hold a token, and a path a user's words.
        fields = {
            "method": scope.get("method", "websocket"),
            "route": getattr(scope.get("route"), "path", None),
            "status": status or None,
            "tenant": getattr(scope.get(TENANT), "id", None),
            "client": (scope.get("client") or [None])[0],
            "seconds": round(seconds, 4),
        }
        log.log(level, "request", extra={"fields": fields})
