"""A session as clients, `kernelpool ps` and the dashboard see it."""

from __future__ import annotations

import asyncio
from typing import Any

from ..session import LocalSession
from .tenant import Tenant

Row = dict[str, Any]


def describe_session(tenant: Tenant, session: LocalSession) -> Row:
    busy = session.expiry.calls > 0
    idle = asyncio.get_running_loop().time() - session.expiry.last_used
    return {
        "key": tenant.key_of(session),
        "name": tenant.name_of(session),
        "sandbox_id": session.sandbox_id,
        "asleep": session.lifecycle.asleep,
        "busy": busy,
        "idle_seconds": 0 if busy else round(idle, 1),
    }


async def with_memory(sessions: list[LocalSession], rows: list[Row]) -> list[Row]:
    held = await asyncio.gather(*(session.memory() for session in sessions))
    return [row | {"memory": memory} for row, memory in zip(rows, held, strict=True)]
