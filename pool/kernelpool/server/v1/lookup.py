"""Finds the session that a request means."""

from __future__ import annotations

import contextlib
from dataclasses import asdict
from typing import Any

from starlette.requests import HTTPConnection, Request

from ...config import check_idempotency_key, check_key
from ...errors import Closed
from ...groups import DEFAULT_PROFILE
from ...session import LocalSession
from ...wire import IDEMPOTENCY_HEADER, LEASE_HEADER, from_segment
from ..frontend import tenant_of
from ..overview import describe_session
from ..problems import Problem
from ..service import Service

SESSION = "kernelpool.session"


def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


def describe(request: Request, session: LocalSession) -> dict[str, Any]:
    about = {"lease": session.id, "profile": session.profile, "metadata": session.metadata}
    if session.profile != DEFAULT_PROFILE:
        about["limits"] = asdict(session.settings.limits)
    return describe_session(tenant_of(request), session) | about


async def name_in(service: Service, request: HTTPConnection) -> str | None:
    """For the router. What is malformed has none, and its route then refuses it."""
    if not isinstance(request, Request):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        match request.method, request.scope["raw_path"].decode("latin-1").split("/")[2:]:
            case _, ["sessions", segment, *_]:
                return check_key(from_segment(segment))
            case "POST", ["sessions"]:
                body = await request.json()
                return check_key(body.get("key")) if isinstance(body, dict) else None
            case "POST", ["restore"]:
                return check_key(request.query_params.get("key"))
            case "POST", ["run"] if service.replicas:
                if key := check_idempotency_key(request.headers.get(IDEMPOTENCY_HEADER)):
                    return await service.replicas.pin(tenant_of(request), key)
    return None


async def find(request: Request, segment: str, create: bool = False) -> LocalSession:
    tenant, name, service = tenant_of(request), from_segment(segment), service_of(request)
    session: LocalSession | None
    if lease := request.headers.get(LEASE_HEADER):
        if closed := service.pool.ending_of(lease):
            raise Closed(str(closed), closed.reason)
        session = await tenant.get(name)
        if not session or session.id != lease:
            closed = None if session else await tenant.why_gone(name)
            raise closed or Closed("The session has ended, or the service was restarted.")
    elif create:
        session = await tenant.find_or_lease(name)
    elif not (session := await tenant.get(name)):
        why = f" {closed}" if (closed := await tenant.why_gone(name)) else ""
        raise Problem(404, f"No session has the key {name!r}.{why} Running a cell makes one.")
    request.scope[SESSION] = session
    return session
