"""A running kernel: a lease, its bridge, and the websockets that listen to it."""

from __future__ import annotations

import itertools
from datetime import datetime
from functools import partial
from typing import Any

from ...jupyter.bridge import Bridge, Packet
from ...session import LocalSession
from ..lines import WholeLines
from ..tenant import Tenant
from .outbox import Outbox, frame_of

NAME = "python3"
# JSON spells a character with at most six bytes, and AutoGen hangs up on a frame over 1 MiB.
TEXT_PER_FRAME = 160_000


class GatewayKernel:
    def __init__(self, tenant: Tenant, session: LocalSession, id: str, name: str) -> None:
        self.name = name
        self.id = id
        self.tenant = tenant
        self.outboxes: set[Outbox] = set()
        self.lines = WholeLines()
        self._serials = itertools.count()
        self.bridge = Bridge(session, self._publish, language=None if name == NAME else name)

    def _publish(self, packet: Packet) -> None:
        if packet["msg_type"] == "stream":
            stream = (packet["content"]["name"], packet["parent_header"])
            self.lines.add(stream, packet["content"]["text"], partial(self._send_text, packet))
        else:
            self.lines.flush()
            self._send(packet)

    def _send_text(self, packet: Packet, text: str) -> None:
        """In `stream` messages like this one, each with an id of its own."""
        for at in range(0, len(text), TEXT_PER_FRAME):
            id = {"msg_id": f"{packet['msg_id']}_{next(self._serials)}"}
            content = packet["content"] | {"text": text[at : at + TEXT_PER_FRAME]}
            self._send(packet | id | {"header": packet["header"] | id, "content": content})

    def _send(self, packet: Packet) -> None:
        frame = frame_of(packet) if self.outboxes else ""
        for outbox in self.outboxes:
            outbox.put(frame)

    def model(self) -> dict[str, Any]:
        bridge, session = self.bridge, self.tenant.name_of(self.bridge.session)
        return model(
            self.id, self.name, session, bridge.last_activity, bridge.state, len(self.outboxes)
        )


def model(
    id: str, name: str, session: str, used: datetime, state: str = "idle", connections: int = 0
) -> dict[str, Any]:
    return {
        "id": id,
        "name": name,
        "last_activity": used.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        "execution_state": state,
        "connections": connections,
        "session": session,  # for its files, under /v1
    }
