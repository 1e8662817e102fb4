"""Starting and finding a tenant's kernels.

Among replicas a kernel's session has a key. It sleeps only to move, when its replica stops.
"""

from __future__ import annotations

import asyncio
import re
import uuid
from datetime import datetime, timezone
from typing import Any

from starlette.requests import HTTPConnection

from ...arguments import LeaseArguments
from ...pool.events import Event
from ...session import LocalSession
from ..frontend import tenant_of
from ..problems import Problem
from ..registry import Registry
from ..service import Service
from ..tenant import Tenant
from .kernels import GatewayKernel, model

_SPEC = "kernelpool.gateway"  # the entry of a session's metadata that names its kernel spec
_KEY = "kernel-"  # and then its id
_ID = re.compile("[0-9a-f-]{36}")


async def session_of(request: HTTPConnection) -> str | None:
    """For the router."""
    match request.scope["path"].split("/"):
        case ["", "api", "kernels", id, *_] if _ID.fullmatch(id):
            return f"{_KEY}{id}"
    return None


class Directory:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._unkeyed = Registry[LocalSession]()
        self._by_session: dict[LocalSession, GatewayKernel] = {}  # those that are awake here
        service.pool.observers.append(self._on_event)

    def _on_event(self, event: Event) -> None:
        if event.kind == "lease_end" and event.session in self._by_session:
            kernel = self._by_session.pop(event.session)
            event.session.sleeps = event.session.key is not None
            kernel.bridge.leave_soon()

    def _add(self, tenant: Tenant, session: LocalSession, id: str, name: str) -> GatewayKernel:
        session.check_open()
        session.sleeps = False
        kernel = self._by_session[session] = GatewayKernel(tenant, session, id, name)
        return kernel

    async def start(self, tenant: Tenant, name: str) -> GatewayKernel:
        id = str(uuid.uuid4())
        if self._service.replicas:
            session = await tenant.lease(
                _KEY + id, arguments=LeaseArguments(metadata={_SPEC: name})
            )
        else:
            self._unkeyed.add(tenant.id, id, session := await tenant.lease(), session)
        return self._add(tenant, session, id, name)

    async def _keyed(self, tenant: Tenant, id: str) -> LocalSession | None:
        session = (
            await tenant.get(_KEY + id) if self._service.replicas and _ID.fullmatch(id) else None
        )
        return session if session and _SPEC in session.metadata else None

    async def _session(self, tenant: Tenant, id: str) -> LocalSession:
        if session := self._unkeyed.get(tenant.id, id) or await self._keyed(tenant, id):
            return session
        advice = "It may have been idle too long; start another."
        raise Problem(404, f"There is no kernel {id!r:.60}. {advice}")

    async def running(self, tenant: Tenant, id: str) -> GatewayKernel:
        """This wakes one that has moved."""
        session = await self._session(tenant, id)
        if session not in self._by_session:
            with session.in_use():
                await session.resume()
        return self._by_session.get(session) or self._add(
            tenant, session, id, session.metadata[_SPEC]
        )

    async def shut_down(self, tenant: Tenant, id: str) -> None:
        session = await self._session(tenant, id)
        kernel = self._by_session.get(session)
        await (kernel.bridge if kernel else session).close()

    def _model(self, tenant: Tenant, session: LocalSession) -> dict[str, Any]:
        if kernel := self._by_session.get(session):
            return kernel.model()
        key, now = tenant.name_of(session), datetime.now(timezone.utc)
        return model(key.removeprefix(_KEY), session.metadata[_SPEC], key, now)

    async def model(self, tenant: Tenant, id: str) -> dict[str, Any]:
        return self._model(tenant, await self._session(tenant, id))

    async def models(self, request: HTTPConnection) -> list[dict[str, Any]]:
        """Without those of a replica that does not answer. Jupyter asks after each of those."""
        service, tenant = self._service, tenant_of(request)
        found = {
            row["id"]: row for body in (await service.ask_others(request)).bodies for row in body
        }
        awake = await tenant.sessions()
        keys = [tenant.name_of(session) for session in awake if _SPEC in session.metadata]
        if service.replicas and not service.is_asked(request):
            stored = await service.replicas.left_behind.with_metadata(_SPEC)
            keys += [
                name for key in stored if key in tenant.pool_keys(name := key.partition("/")[2])
            ]
        ids = {key.removeprefix(_KEY) for key in keys} - found.keys()
        others = await asyncio.gather(*(self._keyed(tenant, id) for id in ids))
        for session in (
            *(each for each in awake if each in self._by_session),
            *filter(None, others),
        ):
            row = self._model(tenant, session)
            found[row["id"]] = row
        return list(found.values())
