"""What E2B's SDK talks to: its control plane, its code interpreter, and a sandbox's `envd`."""

from __future__ import annotations

from functools import partial

from fastapi import APIRouter, Request
from starlette.types import Scope

from ...limits import MIB
from ..frontend import MAX_BODY, Frontend, new_api
from ..service import Service
from . import commands, contexts, control, copies, execute, files, rpc
from .access import KEY_HEADER, tenant_by_access_token
from .errors import render, unsupported
from .sandboxes import SANDBOX_PATHS, Sandboxes

_CONTROL_PATHS = ("/sandboxes", "/v2", "/snapshots", "/templates")
_REFUSED_PATHS = ("/v3", "/default-templates", "/volumes", "/secrets")
_UPLOAD_PATHS = ("/files", "/process.Process/StreamInput")
_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


def frontend(service: Service) -> Frontend:
    api = new_api(render)
    api.state.sandboxes = sandboxes = Sandboxes(service)
    for module in (control, copies, execute, contexts, files, commands):
        api.include_router(module.router)
    api.include_router(files.rpc_router)
    other_calls = APIRouter(route_class=rpc.Route)
    other_calls.post("/filesystem.Filesystem/{path:path}")(_refuse)
    other_calls.post("/process.Process/{path:path}")(_refuse)
    api.include_router(other_calls)
    api.api_route("/{path:path}", methods=_METHODS)(_refuse)

    largest = max(each.limits.workspace for each in service.settings.by_profile().values())

    def max_body(scope: Scope) -> int:
        return largest + MIB if scope["path"] in _UPLOAD_PATHS else MAX_BODY

    return Frontend(
        app=api,
        paths=(*_CONTROL_PATHS, *SANDBOX_PATHS, *_REFUSED_PATHS),
        token_header=KEY_HEADER,
        credential=partial(tenant_by_access_token, sandboxes),
        session_of=sandboxes.session_of,
        max_body=max_body,
        render=render,
    )


async def _refuse(request: Request) -> None:
    raise unsupported(f"{request.method} {request.url.path:.100}")
