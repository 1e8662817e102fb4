"""The host's disk: the folder that holds workspaces, and the reserve that they leave free."""

from __future__ import annotations

import os
from pathlib import Path

from ...cache import cache_folder
from ...errors import BackendError
from ...limits import format_size
from ...spec import Spec


def disk_folder(chosen: str | None, *, make: bool = True) -> Path:
    try:
        path = Path(chosen) if chosen else cache_folder() / "workspaces"
        if make:
            path.mkdir(0o700, parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        raise BackendError(
            f"There is no folder for workspaces on disk: {error}. Set disk_folder."
        ) from error
    return path


def free_bytes(where: int | Path) -> int:
    space = os.statvfs(where)
    return space.f_bavail * space.f_frsize


def require_room(free: int, needed: int, spec: Spec, where: object) -> None:
    if free < needed:
        raise BackendError(
            f"The disk of {where} has {format_size(free)} free, too near the reserve of "
            f"{format_size(spec.disk_reserve)} for another workspace. "
            "Make room there, or lower disk_reserve."
        )
