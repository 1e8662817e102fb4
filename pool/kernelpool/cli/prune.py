"""kernelpool prune"""

from __future__ import annotations

import asyncio

from ..backends import create_backend
from ..config import LEASES, LIMITS, SANDBOX, STORE
from ..text import count
from .settings import CommandSettings, takes_settings


@takes_settings(without=[LIMITS, SANDBOX, LEASES, STORE])
def prune(settings: CommandSettings) -> None:
    """Remove the stopped sandboxes that killed programs left. Running ones stay."""
    removed = asyncio.run(_sweep(settings.pool.get("backend", "auto")))
    for sandbox_id in removed:
        print(sandbox_id)
    print(f"Removed {count(len(removed), 'leftover')}.")


async def _sweep(name: str) -> list[str]:
    backend = create_backend(name)
    try:
        return await backend.sweep()
    finally:
        await backend.close()
