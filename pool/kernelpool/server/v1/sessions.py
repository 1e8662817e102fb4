"""The pool, and the start and end of sessions."""

import asyncio
from collections.abc import Coroutine
from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request, Response

from ...arguments import LeaseArguments
from ...session import LocalSession
from ..frontend import tenant_of, while_connected
from ..overview import with_memory
from ..problems import Json
from . import lookup, schemas
from .lookup import find, service_of
from .schemas import Key, NewLease
from .streams import Emit, Events, wants_events

router = APIRouter(tags=["sessions"])

NEW_SESSION = schemas.reply_of(
    schemas.Session,
    "`session`. One with no key then ends when the client hangs up, and the stream when it ends.",
)


async def reply_with_session(
    request: Request, leasing: Coroutine[Any, Any, LocalSession]
) -> Response:
    session = await while_connected(request, leasing)
    if not wants_events(request):
        return Json(lookup.describe(request, session))

    async def tell(emit: Emit) -> None:
        await emit("session", lookup.describe(request, session))
        if session.key is None and not session.closed:
            session.on_close.append((closed := asyncio.Event()).set)
            await closed.wait()

    return Events(tell, lambda: session.end() if session.key is None else None)


@router.post("/sessions", responses=NEW_SESSION)
async def lease(request: Request, new: NewLease | None = None) -> Response:
    """The key's session if it has one, else a new one, after a wait if the pool is full."""
    arguments = LeaseArguments(new.profile, new.env, new.metadata) if new else None
    leasing = tenant_of(request).lease(new.key if new else None, arguments=arguments)
    return await reply_with_session(request, leasing)


@router.get("/sessions", responses=schemas.reply_of(schemas.Sessions))
async def list_sessions(request: Request, memory: bool = False, asleep: bool = False) -> Response:
    """This tenant's live sessions, and with `asleep` those in the store. `memory` asks each sandbox
    how much it holds. `complete` is false while a replica does not answer."""
    others = await service_of(request).ask_others(request, f"memory={memory}")
    sessions = await tenant_of(request).sessions(asleep)
    rows = [lookup.describe(request, session) for session in sessions]
    rows = await with_memory(sessions, rows) if memory else rows
    # A session that moves meanwhile can be in two answers.
    rows += [row for body in others.bodies for row in body["sessions"]]
    by_name = {row["name"]: row for row in sorted(rows, key=lambda row: not row["asleep"])}
    listed = [row for row in rows if by_name[row["name"]] is row]
    return Json({"sessions": listed, "complete": others.complete})


@router.get("/sessions/{key}", responses=schemas.reply_of(schemas.Session))
async def get_session(request: Request, key: Key) -> Response:
    """The key's session, awake or asleep. This never makes one."""
    return Json(lookup.describe(request, await find(request, key)))


@router.delete("/sessions/{key}", status_code=204)
async def close(request: Request, key: Key) -> None:
    """End the session, and delete what is stored of it."""
    await (await find(request, key)).close()


@router.get("/pool", responses=schemas.reply_of(schemas.Pool))
async def get_pool(request: Request) -> Response:
    """The counts and usage that this tenant may see, and each sandbox's limits."""
    service, tenant = service_of(request), tenant_of(request)
    stats, usage = service.accounting.stats_for(tenant), service.accounting.usage_for(tenant)
    of = None if tenant.settings.sees_pool else tenant.id
    limits = asdict(service.settings.limits)
    return Json({"stats": asdict(stats), "stats_of": of, "limits": limits, "usage": usage})


@router.get("/describe", responses=schemas.reply_of(schemas.Description))
async def describe(request: Request, profile: str | None = None) -> Response:
    """What a model should know of the sandbox: limits, packages, and what persists."""
    describing = service_of(request).pool.describe(profile, tenant_of(request).group)
    return Json({"text": await while_connected(request, describing)})
