"""Creating, finding and ending sandboxes."""

import math
from datetime import datetime, timezone
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Query, Request, Response
from pydantic import AwareDatetime, BaseModel, Field

from ...config import Settings
from ...limits import KIB, MIB, format_size
from ..frontend import tenant_of, while_connected
from ..problems import Json, Problem
from .sandboxes import Sandbox, Variables, addressed, sandboxes_of, unsupported

router = APIRouter()

# The SDK chooses its features by this. It streams uploads, and itself refuses file metadata.
ENVD_VERSION = "0.5.7"
TEMPLATES = ("code-interpreter-v1", "base")
DEFAULT_SECONDS = 300
MAX_SETTINGS_BYTES = 256 * KIB  # they are held for as long as the sandbox lives

Seconds = Annotated[int, Field(ge=0, lt=2**31)]


class Timeout(BaseModel):
    timeout: Seconds


class Connect(BaseModel):
    timeout: Seconds = DEFAULT_SECONDS


class NewSandbox(Connect):
    templateID: str = TEMPLATES[0]
    metadata: dict[str, str] | None = None
    envVars: Variables | None = None
    cpuCount: int = 0
    memoryMB: int = 0
    allow_internet_access: bool | None = None
    autoPause: Any = None
    mcp: Any = None
    network: Any = None
    iam: Any = None
    volumeMounts: Any = None

    def check(self, settings: Settings) -> None:
        if self.templateID not in TEMPLATES:
            advice = "Leave it out, and choose the image with `kernelpool serve --image`."
            raise unsupported(f"the template {self.templateID!r:.60}", advice)
        for name in ("autoPause", "mcp", "network", "iam", "volumeMounts"):
            if getattr(self, name):
                raise unsupported(f"the option {name}", "Leave it out.")
        if self.allow_internet_access is False and settings.allow_hosts:
            advice = "Every sandbox here can reach its hosts; use a service that has none."
            raise unsupported("allow_internet_access=False on a service with --allow-hosts", advice)
        limits = settings.limits
        if self.cpuCount > math.ceil(limits.cpus) or self.memoryMB * MIB > limits.memory:
            raise Problem(
                400,
                f"A sandbox here has {limits.cpus:g} CPU and {format_size(limits.memory)}. "
                "Ask for no more, or start the service with higher limits.",
            )


@router.post("/sandboxes", status_code=201)
@router.post("/v2/sandboxes", status_code=201)
async def create(request: Request, wanted: NewSandbox) -> Any:
    sandboxes, tenant = sandboxes_of(request), tenant_of(request)
    wanted.check(sandboxes.service.settings)
    if len(await request.body()) > MAX_SETTINGS_BYTES:
        raise Problem(413, f"Metadata and variables may hold {format_size(MAX_SETTINGS_BYTES)}.")
    key = request.headers.get("idempotency-key")
    sandbox = next((s for s in sandboxes.live.of(tenant.id) if s.idempotency_key == key), None)
    if not (key and sandbox):
        sandbox = Sandbox(tenant, await while_connected(request, tenant.lease()))
        sandbox.end_in(wanted.timeout)
        sandboxes.live.add(tenant.id, sandbox.id, sandbox.session, sandbox)
        sandbox.template, sandbox.idempotency_key = wanted.templateID, key
        sandbox.metadata, sandbox.envs = wanted.metadata or {}, wanted.envVars or {}
    return _with_tokens(request, sandbox)


@router.get("/sandboxes")
@router.get("/v2/sandboxes")
async def list_sandboxes(
    request: Request,
    metadata: str = "",
    state: str = "running",
    template: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    after: Annotated[AwareDatetime | None, Query(alias="startedAfter")] = None,
    limit: Annotated[int, Query(ge=1)] = 100,
    start: Annotated[int, Query(alias="nextToken", ge=0)] = 0,
) -> Response:
    wanted = {unquote(name): unquote(value) for name, value in parse_qsl(metadata, True)}
    found = [
        sandbox
        for sandbox in sandboxes_of(request).live.of(tenant_of(request).id)
        if "running" in state and wanted.items() <= sandbox.metadata.items()
        if template in (None, sandbox.template) and (not after or sandbox.started > after)
    ][:: 1 if order == "asc" else -1]
    more = {"X-Next-Token": str(start + limit)} if start + limit < len(found) else None
    return Json([_describe(sandbox) for sandbox in found[start : start + limit]], headers=more)


@router.get("/sandboxes/{id}")
async def get_info(request: Request, id: str) -> Any:
    return _with_tokens(request, _find(request, id))


@router.post("/sandboxes/{id}/connect")
@router.post("/v2/sandboxes/{id}/connect")
async def connect(request: Request, id: str, wanted: Connect | None = None) -> Any:
    sandbox, seconds = _find(request, id), (wanted or Connect()).timeout
    if seconds > (sandbox.ends - datetime.now(timezone.utc)).total_seconds():
        sandbox.end_in(seconds)
    sandbox.session.expiry.touch()
    return _with_tokens(request, sandbox)


@router.post("/sandboxes/{id}/timeout", status_code=204)
async def set_timeout(request: Request, id: str, wanted: Timeout) -> None:
    sandbox = _find(request, id)
    sandbox.end_in(wanted.timeout)
    sandbox.session.expiry.touch()


@router.delete("/sandboxes/{id}", status_code=204)
async def kill(request: Request, id: str) -> None:
    await _find(request, id).session.close()


@router.get("/health", status_code=204)
async def is_running(request: Request) -> None:
    addressed(request)


def _find(request: Request, id: str) -> Sandbox:
    if not (sandbox := sandboxes_of(request).live.get(tenant_of(request).id, id)):
        raise Problem(404, f"There is no sandbox {id!r:.60}. It may have ended.")
    return sandbox


def _with_tokens(request: Request, sandbox: Sandbox) -> dict[str, Any]:
    token = sandboxes_of(request).access_token(sandbox.tenant, sandbox.id)
    return _describe(sandbox) | {"envdAccessToken": token, "trafficAccessToken": token}


def _describe(sandbox: Sandbox) -> dict[str, Any]:
    limits = sandbox.session.settings.limits
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.template,
        "clientID": "kernelpool",
        # Without one the SDK would build addresses on E2B's own domain. This never resolves.
        "domain": "kernelpool.invalid",
        "envdVersion": ENVD_VERSION,
        "state": "running",
        "startedAt": sandbox.started.isoformat(),
        "endAt": sandbox.ends.isoformat(),
        "expiresAt": None,
        "pausedRetentionSeconds": None,
        "cpuCount": math.ceil(limits.cpus),
        "memoryMB": limits.memory // MIB,
        "diskSizeMB": limits.workspace // MIB,
        "allowInternetAccess": bool(sandbox.session.settings.allow_hosts),
        "metadata": sandbox.metadata,
    }
