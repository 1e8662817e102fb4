"""The running kernels: each a lease, its bridge, and the websockets that listen to it."""

from __future__ import annotations

import itertools
import uuid
from typing import Any

from ...jupyter.bridge import Bridge, Packet
from ...session import LocalSession
from ...tasks import Tasks
from ..lines import WholeLines
from ..problems import Problem
from ..registry import Registry
from ..tenant import Tenant
from .outbox import Outbox, frames_of, with_text

NAME = "python3"


class GatewayKernel:
    def __init__(self, tenant: Tenant, session: LocalSession) -> None:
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
    def __init__(self) -> None:
        self._live: Registry[GatewayKernel] = Registry()
        self._tasks = Tasks()

    async def start(self, tenant: Tenant) -> GatewayKernel:
        session = await tenant.lease()
        kernel = GatewayKernel(tenant, session)
        session.on_close.append(lambda: self._tasks.spawn(kernel.bridge.close()))
        return self._live.add(tenant.id, kernel.id, session, kernel)

    def of(self, tenant: Tenant) -> list[GatewayKernel]:
        return self._live.of(tenant.id)

    def find(self, tenant: Tenant, id: str) -> GatewayKernel:
        if not (kernel := self._live.get(tenant.id, id)):
            raise Problem(
                404,
                f"There is no kernel {id!r:.60}. It may have been idle too long; start another.",
            )
        return kernel
