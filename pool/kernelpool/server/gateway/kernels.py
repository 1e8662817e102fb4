"""The running kernels: each a lease, its bridge, and the websockets that listen to it."""

from __future__ import annotations

import itertools
import uuid
from typing import Any

from ...jupyter.bridge import Bridge, Packet
from ...pool.events import Event
from ...session import AsyncSession
from ...tasks import Tasks
from ..lines import WholeLines
from ..problems import Problem
from ..service import Service
from ..tenant import Tenant
from .outbox import Outbox, frames_of, with_text

NAME = "python3"


class Kernel:
    def __init__(self, tenant: Tenant, session: AsyncSession) -> None:
        self.id = str(uuid.uuid4())
        self.tenant = tenant
        self.outboxes: set[Outbox] = set()
        self.lines = WholeLines()
        self._serials = itertools.count()
        self.bridge = Bridge(session, self._publish)

    def _publish(self, packet: Packet) -> None:
        if packet["msg_type"] == "stream":
            content = packet["content"]
            self.lines.add(
                (content["name"], packet["parent_header"]),
                content["text"],
                lambda text: self._send(with_text(packet, text, next(self._serials))),
            )
        else:
            self.lines.flush()
            self._send(packet)

    def _send(self, packet: Packet) -> None:
        frames = frames_of(packet) if self.outboxes else []
        for outbox in self.outboxes:
            outbox.put(frames)

    def model(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": NAME,
            "last_activity": self.bridge.last_activity.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "execution_state": self.bridge.state,
            "connections": len(self.outboxes),
            "session": self.tenant.name_of(self.bridge.session),  # for its files, under /v1
        }


class Kernels:
    def __init__(self, service: Service) -> None:
        self._by_id: dict[str, Kernel] = {}
        self._by_session: dict[AsyncSession, Kernel] = {}
        self._tasks = Tasks()
        service.pool._observe(self._on_event)

    async def start(self, tenant: Tenant) -> Kernel:
        session = await tenant.lease()
        kernel = Kernel(tenant, session)
        self._by_id[kernel.id] = self._by_session[session] = kernel
        return kernel

    def of(self, tenant: Tenant) -> list[Kernel]:
        return [kernel for kernel in self._by_id.values() if kernel.tenant is tenant]

    def find(self, tenant: Tenant, id: str) -> Kernel:
        kernel = self._by_id.get(id)
        if not kernel or kernel.tenant is not tenant:
            raise Problem(
                404,
                f"There is no kernel {id!r:.60}. It may have been idle too long; start another.",
            )
        return kernel

    def _on_event(self, event: Event) -> None:
        if event.kind == "lease_end" and event.session in self._by_session:
            kernel = self._by_session.pop(event.session)
            del self._by_id[kernel.id]
            self._tasks.spawn(kernel.bridge.close())
