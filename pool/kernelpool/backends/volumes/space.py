"""The host's disk: the folder that holds workspaces, and the reserve that they leave free."""

from __future__ import annotations

import os
from pathlib import Path

from ...cache import cache_folder
from ...errors import BackendError
from ...limits import format_size
from ...spec import Spec


def disk_folder(spec: Spec | None) -> Path:
    """Blocks. It is made if it is missing."""
    try:
        chosen = spec and spec.disk_folder
        path = Path(chosen) if chosen else cache_folder() / "workspaces"
        path.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        raise BackendError(
            f"There is no folder for workspaces on disk: {error}. Set disk_folder."
        ) from error
    return path


def free_bytes(where: int | Path) -> int:
    space = os.statvfs(where)
    return space.f_bavail * space.f_frsize


def require_room(free: int, reserve: int, where: object) -> None:
    if free < reserve:
        raise BackendError(
            f"The disk of {where} has {format_size(free)} free, and workspaces leave "
            f"{format_size(reserve)} of it alone. Make room there, or lower disk_reserve."
        )
