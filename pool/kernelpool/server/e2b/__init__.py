"""What E2B's SDK talks to: its control plane, its code interpreter, and a sandbox's `envd`."""

from __future__ import annotations

from fastapi import Request, Response
from starlette.types import Scope

from ...limits import MIB
from ..frontend import MAX_BODY, Frontend, new_api
from ..problems import Json, Problem
from ..service import Service
from . import commands, control, execute, files
from .sandboxes import SANDBOX_PATHS, Sandboxes, unsupported

_CONTROL_PATHS = ("/sandboxes", "/v2")
_REFUSED_PATHS = ("/v3", "/templates", "/default-templates", "/snapshots", "/volumes", "/secrets")
_METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]


def frontend(service: Service) -> Frontend:
    api = new_api(_render)
    api.state.sandboxes = sandboxes = Sandboxes(service)
    for module in (control, execute, files, commands):
        api.include_router(module.router)

    @api.api_route("/{path:path}", methods=_METHODS)
    async def refuse(request: Request, path: str) -> None:
        raise unsupported(f"{request.method} /{path:.100}")

    def max_body(scope: Scope) -> int:
        return service.settings.limits.workspace + MIB if scope["path"] == "/files" else MAX_BODY

    return Frontend(
        app=api,
        paths=(*_CONTROL_PATHS, *SANDBOX_PATHS, *_REFUSED_PATHS),
        token_header="x-api-key",
        credential=sandboxes.tenant_by_access_token,
        max_body=max_body,
        render=_render,
    )


def _render(problem: Problem) -> Response:
    status, message = problem.status_code, problem.message
    if status == 410:
        # By this status and these words the SDK knows that a sandbox has ended.
        status, message = 502, f"The sandbox was not found. {message}"
    elif status == 401:
        message += " E2B's SDK takes it from E2B_API_KEY. Signed URLs are not supported."
    return Json({"code": status, "message": message}, status, problem.headers)
