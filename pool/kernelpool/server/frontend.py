"""What a frontend is, and what each needs to serve a request."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from fastapi import FastAPI
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Scope

from ..limits import MAX_CODE_BYTES
from .problems import EXPECTED, Json, Problem, as_json, problem_of
from .tenant import Tenant

T = TypeVar("T")

MAX_BODY = 4 * MAX_CODE_BYTES  # JSON's escapes make code longer
TENANT = "kernelpool.tenant"
BODY_LIMIT = "kernelpool.body_limit"  # a route may lower it, once it knows the session
CLOSE = "kernelpool.close"  # in a scope's state: what closes its connection
FAILURE = "kernelpool.failure"  # the error that a reply is about, so that a replica can act on it

SessionOf = Callable[[HTTPConnection], Awaitable[str | None]]


class Answers(NamedTuple):
    """The other replicas' replies, as JSON. It is not `complete` if one of them gave none."""

    bodies: list[Any]
    complete: bool = True


@dataclass(frozen=True, kw_only=True)
class Frontend:
    """One protocol's routes. The guard sends it the paths that it names, once they have passed.

    Every frontend takes `Authorization: Bearer T` and `Authorization: token T`.
    """

    app: ASGIApp
    paths: tuple[str, ...]  # "/a" is that path and all below it; "/" is only itself
    needs_token: bool = True  # if not, its routes check a signature themselves
    token_query: str | None = None  # a query parameter that may carry the token
    token_header: str | None = None  # a header that may, in lower case
    # A credential of the frontend's own, asked when no token matched. Compare it in constant time.
    credential: Callable[[HTTPConnection], Awaitable[Tenant | None]] | None = None
    # For replicas: the name of the session that a request means, or None if any replica will do.
    # For HTTP it gets a Request, whose body it may read. A frontend without one is never passed on.
    session_of: SessionOf | None = None
    max_body: Callable[[Scope], int] = lambda _: MAX_BODY
    render: Callable[[Problem], Response] = as_json  # how its clients expect a refusal
    # Entered before the first request, and left after the pool has closed.
    lifespan: Callable[[], AbstractAsyncContextManager[object]] = nullcontext
    # Awaited as the service stops, before the pool puts its keyed sessions to sleep.
    before_close: Callable[[], Awaitable[object]] = lambda: asyncio.sleep(0)


def new_api(render: Callable[[Problem], Response] = as_json, **options: Any) -> FastAPI:
    """An app whose routes may let the pool's errors rise. Routes must be `async def`."""
    defaults: dict[str, Any] = {
        "openapi_url": None,
        "redirect_slashes": False,
        "default_response_class": Json,
        # Its records hold URLs and rejected input, so tokens and code.
        "telemetry": {"tracing": False, "metrics": False, "logs": False},
    }
    api = FastAPI(docs_url=None, redoc_url=None, **defaults | options)

    async def refuse(request: Request, error: Exception) -> Response:
        request.scope[FAILURE] = error
        return render(problem_of(error))

    for kind in (*EXPECTED, Exception):  # the last is still raised afterwards, and so logged
        api.add_exception_handler(kind, refuse)
    return api


def tenant_of(connection: HTTPConnection) -> Tenant:
    tenant: Tenant = connection.scope[TENANT]
    return tenant


async def hang_up(request: Request) -> None:
    """Cut a reply short. Under `while_connected` this ends as if the client had gone."""
    request.scope["state"][CLOSE]()
    await asyncio.Future()


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Await `work`, and cancel it if the client goes. Read the request's body before this.

    Work that ends just as the client goes still returns, so the caller can give back a lease.
    """
    task = asyncio.create_task(work)
    gone = False

    async def watch() -> None:
        nonlocal gone
        while (await request.receive())["type"] != "http.disconnect":
            pass
        gone = task.cancel()

    watcher = asyncio.create_task(watch())
    try:
        return await task
    except asyncio.CancelledError:
        if gone:
            raise ClientDisconnect from None
        raise
    finally:
        if not watcher.cancel() and not watcher.cancelled():
            watcher.exception()  # a body over its limit, which nobody wanted to read
