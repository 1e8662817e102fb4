"""kernelpool prune"""

from __future__ import annotations

import asyncio

from .. import snapshot
from ..backends import create_backend
from ..config import LEASES, LIMITS, SANDBOX, STORE
from ..text import count
from .settings import CommandSettings, takes_settings


@takes_settings(without=[LIMITS, SANDBOX, LEASES, STORE])
def prune(settings: CommandSettings) -> None:
    """Remove the stopped sandboxes that killed programs left, and stale snapshots."""
    removed = asyncio.run(_sweep(settings.pool.get("backend", "auto")))
    removed += map(str, snapshot.prune())
    for name in removed:
        print(name)
    print(f"Removed {count(len(removed), 'leftover')}.")


async def _sweep(name: str) -> list[str]:
    backend = create_backend(name)
    try:
        return await backend.sweep()
    finally:
        await backend.close()
