"""Finds the session that a request means, and remembers how leases ended."""

from __future__ import annotations

import asyncio
import secrets
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request

from ...errors import Closed
from ...pool.events import Event
from ...session import AsyncSession
from ...wire import LEASE_HEADER, from_segment
from ..frontend import tenant_of
from ..overview import describe_session
from ..problems import Problem
from ..service import Service

SESSION = "kernelpool.session"
REMEMBERED_ENDS = 1000


@dataclass
class _Lease:
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Desk:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._leases: weakref.WeakKeyDictionary[AsyncSession, _Lease] = weakref.WeakKeyDictionary()
        self._ends: OrderedDict[str, tuple[str, str]] = OrderedDict()
        service.pool._observe(self._on_event)

    def _lease_of(self, session: AsyncSession) -> _Lease:
        if session not in self._leases:
            self._leases[session] = _Lease()
        return self._leases[session]

    def _on_event(self, event: Event) -> None:
        if event.kind == "lease_end" and event.session:
            self.note_end(event.session)

    def note_end(self, session: AsyncSession) -> None:
        # A session that only went to sleep is not closed, and its handles stay good.
        if session._closed and (lease := self._leases.get(session)):
            lease.ended.set()
            self._ends[lease.id] = (str(session._closed), session._closed.reason)
            if len(self._ends) > REMEMBERED_ENDS:
                self._ends.popitem(last=False)

    async def end_of(self, session: AsyncSession) -> None:
        if not session._closed:
            await self._lease_of(session).ended.wait()

    def describe(self, request: Request, session: AsyncSession) -> dict[str, Any]:
        return describe_session(tenant_of(request), session) | {"lease": self._lease_of(session).id}

    async def find(self, request: Request, segment: str, create: bool = False) -> AsyncSession:
        tenant, name = tenant_of(request), from_segment(segment)
        session: AsyncSession | None
        if lease := request.headers.get(LEASE_HEADER):
            if lease in self._ends:
                raise Closed(*self._ends[lease])
            session = await tenant.get(name)
            # The store keeps no ids, so what comes from it takes that of the handle that asks.
            is_stored = self.service.settings.store is not None
            if not session or not (is_stored or self._lease_of(session).id == lease):
                raise Closed("The session has ended, or the service was restarted.")
            if session not in self._leases:
                self._leases[session] = _Lease(lease[:16])
        elif create:
            session = await tenant.reach(name)
        elif not (session := await tenant.get(name)):
            raise Problem(404, f"No session has the key {name!r}. Running a cell makes one.")
        request.scope[SESSION] = session
        return session


def desk_of(request: Request) -> Desk:
    desk: Desk = request.app.state.desk
    return desk


async def find(request: Request, segment: str, create: bool = False) -> AsyncSession:
    return await desk_of(request).find(request, segment, create)
