"""kernelpool prune"""

from __future__ import annotations

import asyncio
import os

from .. import snapshot
from ..backends import create_backend
from ..config import LEASES, LIMITS, SANDBOX, STORE, HostPath
from ..text import count
from .settings import CommandSettings, takes_settings


@takes_settings(without=[LIMITS, SANDBOX, LEASES, STORE])
def prune(settings: CommandSettings) -> None:
    """Remove the sandboxes and workspaces that killed programs left, and stale snapshots."""
    removed = asyncio.run(
        _sweep(settings.pool.get("backend", "auto"), settings.pool.get("disk_folder"))
    )
    removed += map(str, snapshot.prune())
    for name in removed:
        print(name)
    print(f"Removed {count(len(removed), 'leftover')}.")


async def _sweep(name: str, disk_folder: HostPath | None) -> list[str]:
    backend = create_backend(name)
    try:
        return await backend.sweep(os.path.abspath(disk_folder) if disk_folder else None)
    finally:
        await backend.close()
