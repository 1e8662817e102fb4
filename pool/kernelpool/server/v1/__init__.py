"""The service's own HTTP API."""

from __future__ import annotations

import collections
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI
from starlette.types import Message, Receive, Scope, Send

from ...session.jobs import Jobs
from ...tasks import Tasks
from ...wire import SANDBOX_HEADER
from ..frontend import MAX_BODY, TENANT, Frontend, new_api
from ..service import Service
from . import cells, commands, contexts, files, jobs, links, schemas, sessions, state
from .lookup import SESSION, name_in


def api_of(service: Service) -> FastAPI:
    api = new_api(
        title="kernelpool",
        summary="Warm, stateful, isolated Python kernels for AI agents.",
        version=version("kernelpool"),
        openapi_url="/openapi.json",
        responses=schemas.ERRORS,
        generate_unique_id_function=lambda route: route.name,
    )
    api.state.service = service
    api.state.jobs = collections.defaultdict(lambda: Jobs(Tasks()))  # by tenant, for /v1/run
    for module in (cells, jobs, commands, contexts, sessions, files, links, state):
        api.include_router(module.router, prefix="/v1")
    schemas.declare_token(api)
    return api


def frontend(service: Service) -> Frontend:
    api = api_of(service)
    every = {name: each.limits for name, each in service.settings.by_profile().items()}
    largest = max(limits.workspace for limits in every.values())

    def max_body(scope: Scope) -> int:
        if scope["path"] == "/v1/restore":
            allowed = map(every.__getitem__, filter(scope[TENANT].group.allows, every))
            return max(limits.memory + limits.workspace for limits in allowed) + MAX_BODY
        return largest if scope["method"] == "PUT" else MAX_BODY

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_sandbox(message: Message) -> None:
            if message["type"] == "http.response.start" and (session := scope.get(SESSION)):
                header = (SANDBOX_HEADER.lower().encode(), (session.sandbox_id or "").encode())
                message["headers"] = [*message["headers"], header]
            await send(message)

        # Routes match the path as it was sent, so that %2F in a key is no separator.
        scope["path"] = scope["raw_path"].decode("latin-1")
        await api(scope, receive, send_with_sandbox)

    return Frontend(
        app=app, paths=("/v1",), max_body=max_body, session_of=partial(name_in, service)
    )
