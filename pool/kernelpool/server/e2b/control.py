"""Creating, finding, pausing and ending sandboxes."""

import asyncio
import math
import time
from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Query, Request, Response
from pydantic import AwareDatetime, BaseModel, Field

from ...config import Settings
from ...groups import DEFAULT_PROFILE
from ...limits import MIB, format_size
from ..frontend import tenant_of, while_connected
from ..problems import RETRY_SOON, Json, Problem
from .access import access_token
from .errors import unsupported
from .files import HOME
from .network import Network
from .sandbox import Facts, Sandbox
from .sandboxes import IDEMPOTENCY_HEADER, Variables, addressed, named, sandboxes_of

router = APIRouter()

# The SDK chooses its features by this. It streams uploads, and itself refuses file metadata.
ENVD_VERSION = "0.5.7"
DEFAULT_TEMPLATES = ("code-interpreter-v1", "base")
DEFAULT_SECONDS = 300
LIST_SECONDS = 15.0  # by then a replica that does not answer has lost its sandboxes

Seconds = Annotated[int, Field(ge=0, lt=2**31)]
Limit = Annotated[int, Query(ge=1)]
NextToken = Annotated[int, Query(alias="nextToken", ge=0)]


class Timeout(BaseModel):
    timeout: Seconds


class Pause(BaseModel):
    memory: bool = True


class Size(BaseModel):
    cpuCount: int = 0
    memoryMB: int = 0

    def check_size(self, settings: Settings) -> None:
        limits = settings.limits
        if self.cpuCount > math.ceil(limits.cpus) or self.memoryMB * MIB > limits.memory:
            raise Problem(
                400,
                f"This sandbox has {limits.cpus:g} CPU and {format_size(limits.memory)}. "
                "Ask for no more, or name a profile with higher limits as the template.",
            )


class Connect(Size, Pause):
    timeout: Seconds = DEFAULT_SECONDS


class AutoResume(BaseModel):
    enabled: bool = False


class NewSandbox(Size):
    templateID: str = DEFAULT_TEMPLATES[0]
    timeout: Seconds = DEFAULT_SECONDS
    metadata: dict[str, str] | None = None
    envVars: Variables | None = None
    allow_internet_access: bool | None = None
    network: Network | None = None
    autoPause: bool | None = None
    autoPauseMemory: bool = True
    autoResume: AutoResume | None = None
    pausedRetentionSeconds: Any = None
    mcp: Any = None
    iam: Any = None
    volumeMounts: Any = None

    def facts(self, idempotency_key: str | None) -> Facts:
        for name in ("pausedRetentionSeconds", "mcp", "iam", "volumeMounts"):
            if getattr(self, name):
                raise unsupported(f"the option {name}", "Leave it out.")
        network = self.network or Network()
        if self.allow_internet_access is not None:
            network.allow_internet_access = self.allow_internet_access
        return Facts(
            template=self.templateID,
            timeout=self.timeout,
            on_timeout="pause" if self.autoPause else "kill",
            pause_variables=self.autoPauseMemory,
            auto_resume=bool(self.autoResume and self.autoResume.enabled),
            network=network,
            idempotency_key=idempotency_key,
        )


@router.post("/sandboxes", status_code=201)
@router.post("/v2/sandboxes", status_code=201)
async def create(request: Request, wanted: NewSandbox) -> Any:
    facts = wanted.facts(key := request.headers.get(IDEMPOTENCY_HEADER))
    sandboxes, tenant = sandboxes_of(request), tenant_of(request)
    id = await sandboxes.repeatable_id(request)

    async def earlier() -> Sandbox | None:
        if id:
            return await sandboxes.get(tenant, id)
        running = await sandboxes.of(tenant, stored=False) if key else []
        return next((each for each in running if each.facts.idempotency_key == key), None)

    if not (sandbox := await earlier()):
        try:
            sandbox = await while_connected(request, _create(request, wanted, facts, id))
        except ValueError:  # a repeat that came at the same time may have taken the id
            if not (sandbox := await earlier()):
                raise
    return await with_tokens(request, sandbox)


async def _create(request: Request, wanted: NewSandbox, facts: Facts, id: str | None) -> Sandbox:
    """A template is a profile or a snapshot."""
    sandboxes, tenant, profile = sandboxes_of(request), tenant_of(request), wanted.templateID
    profiles, snapshot = sandboxes.service.pool.profiles, None
    if profile not in profiles or not tenant.group.allows(profile):
        if profile in DEFAULT_TEMPLATES:
            profile = DEFAULT_PROFILE
        elif snapshot := await sandboxes.snapshot(tenant, profile):
            profile = snapshot.session.profile
    # One answer for both, so that a tenant learns nothing of the others' profiles.
    if profile not in profiles or not tenant.group.allows(profile):
        allowed = ", ".join(filter(tenant.group.allows, profiles))
        raise Problem(
            400,
            f"There is no template {profile!r:.60} that this token may use. Leave it out, or name "
            f"a snapshot or a profile: {allowed}. kernelpool does not support building templates.",
        )
    wanted.check_size(profiles[profile].settings)
    facts.network.check(profiles[profile].settings)
    # By this a shell calls the working directory what it is called on E2B.
    env = {"PWD": HOME, **(snapshot.session.env if snapshot else {}), **(wanted.envVars or {})}
    restore = await snapshot.checkpoint() if snapshot else None
    return await sandboxes.create(tenant, facts, profile, env, wanted.metadata or {}, restore, id)


@router.get("/sandboxes")
@router.get("/v2/sandboxes")
async def list_sandboxes(
    request: Request,
    metadata: str = "",
    state: Annotated[list[str] | None, Query()] = None,
    template: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    after: Annotated[AwareDatetime | None, Query(alias="startedAfter")] = None,
    limit: Limit = 100,
    start: NextToken = 0,
) -> Response:
    wanted = {unquote(name): unquote(value) for name, value in parse_qsl(metadata, True)}
    default = "running,paused" if request.url.path.startswith("/v2") else "running"
    states = ",".join(state or [default]).split(",")
    sandboxes, others = sandboxes_of(request), await _of_other_replicas(request)
    is_asked = sandboxes.service.is_asked(request)
    stored = not is_asked and bool("paused" in states or sandboxes.service.replicas)
    found = [
        describe(sandbox)
        for sandbox in await sandboxes.of(tenant_of(request), stored=stored)
        if _state(sandbox) in states and wanted.items() <= sandbox.metadata.items()
        if template in (None, sandbox.facts.template) and not sandbox.facts.snapshot_of
        if not after or sandbox.facts.started > after
    ]
    if is_asked:
        return Json(found)
    # One that moves meanwhile can be in two answers.
    found = list({row["sandboxID"]: row for row in (*others, *found)}.values())
    found.sort(key=lambda row: datetime.fromisoformat(row["startedAt"]))
    return page(found[:: 1 if order == "asc" else -1], start, limit)


async def _of_other_replicas(request: Request) -> list[dict[str, Any]]:
    """Those that are awake there. The protocol has no way to say that a list lacks some."""
    service, deadline = sandboxes_of(request).service, time.monotonic() + LIST_SECONDS
    while not (answers := await service.ask_others(request)).complete:
        if time.monotonic() > deadline:
            message = "A replica, or the store, does not answer, so the list would lack sandboxes."
            raise Problem(503, message, "backend", RETRY_SOON)
        await asyncio.sleep(0.5)
    return [row for body in answers.bodies for row in body]


def page(items: Sequence[object], start: int, limit: int) -> Response:
    more = {"X-Next-Token": str(start + limit)} if start + limit < len(items) else None
    return Json(items[start : start + limit], headers=more)


@router.get("/sandboxes/{id}")
async def get_info(request: Request, id: str) -> Any:
    return await with_tokens(request, await named(request, id))


@router.post("/sandboxes/{id}/connect")
@router.post("/v2/sandboxes/{id}/connect")
async def connect(request: Request, id: str, wanted: Connect | None = None) -> Any:
    sandbox, wanted = await named(request, id), wanted or Connect()
    wanted.check_size(sandbox.session.settings)
    await sandbox.resume(wanted.timeout, variables=wanted.memory)
    return await with_tokens(request, sandbox)


@router.post("/sandboxes/{id}/pause", status_code=204)
async def pause(request: Request, id: str, wanted: Pause | None = None) -> None:
    sandbox = await named(request, id)
    if not await sandbox.pause(variables=(wanted or Pause()).memory):
        raise Problem(409, "The sandbox is paused already.")  # the SDK then returns False


@router.post("/sandboxes/{id}/timeout", status_code=204)
async def set_timeout(request: Request, id: str, wanted: Timeout) -> None:
    if not await (await named(request, id)).set_timeout(wanted.timeout):
        raise Problem(409, "The sandbox is paused. Resume it with connect(timeout=...).")


@router.put("/sandboxes/{id}/network", status_code=204)
async def update_network(request: Request, id: str, wanted: Network) -> None:
    sandbox = await named(request, id)
    wanted.check(sandbox.session.settings)
    wanted.allowPublicTraffic = sandbox.facts.network.allowPublicTraffic
    await sandbox.set_network(wanted)


@router.delete("/sandboxes/{id}", status_code=204)
async def kill(request: Request, id: str) -> None:
    await (await named(request, id)).kill()


@router.get("/health", status_code=204)
async def is_running(request: Request) -> None:
    await addressed(request)


async def with_tokens(request: Request, sandbox: Sandbox) -> dict[str, Any]:
    token = await access_token(request, sandbox.id)
    return describe(sandbox) | {"envdAccessToken": token, "trafficAccessToken": token}


def _state(sandbox: Sandbox) -> str:
    return "paused" if sandbox.paused else "running"


def describe(sandbox: Sandbox) -> dict[str, Any]:
    facts, settings = sandbox.facts, sandbox.session.settings
    return {
        "sandboxID": sandbox.id,
        "templateID": facts.template,
        "clientID": "kernelpool",
        # Without one the SDK would build addresses on E2B's own domain. This never resolves.
        "domain": "kernelpool.invalid",
        "envdVersion": ENVD_VERSION,
        "state": _state(sandbox),
        "startedAt": facts.started.isoformat(),
        "endAt": sandbox.ends.isoformat(),
        "expiresAt": None,
        "pausedRetentionSeconds": None,
        "cpuCount": math.ceil(settings.limits.cpus),
        "memoryMB": settings.limits.memory // MIB,
        "diskSizeMB": settings.limits.workspace // MIB,
        "allowInternetAccess": bool(settings.allow_hosts),
        "network": facts.network.described(),
        "lifecycle": {"onTimeout": facts.on_timeout, "autoResume": facts.auto_resume},
        "metadata": sandbox.metadata,
    }
