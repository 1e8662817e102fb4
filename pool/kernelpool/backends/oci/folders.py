"""Workspaces that are folders of this machine, for where there are no loop devices."""

from __future__ import annotations

import asyncio
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from ...errors import BackendError
from ...spec import Spec, VolumeMount
from ...tasks import in_thread
from ..base import Ending
from ..link import Link
from ..volumes import watched
from ..volumes.space import disk_folder
from . import state
from .runtime import environment, locate
from .users import Mappings, subordinate_mappings

# The name of a folder in disk_folder, where the user may keep other things.
_PATTERN = state.PREFIX + "[0-9a-f]" * 16


class WatcherProcess:
    """It has a Sandbox's methods. In a session of its own, it outlives `kill -9` of the owner."""

    def __init__(self) -> None:
        try:
            with Link.pipes() as (self._link, stdin, stdout):
                self._process = subprocess.Popen(
                    [sys.executable, *watched.ARGUMENTS],
                    stdin=stdin,
                    stdout=stdout,
                    stderr=subprocess.PIPE,
                    cwd="/",
                    env=environment(),
                    start_new_session=True,
                )
        except OSError as error:
            raise BackendError(f"Could not start the watcher of a workspace: {error}.") from error
        self.id = str(self._process.pid)

    async def read(self) -> bytes:
        try:
            return await self._link.read()
        except OSError:
            return b""

    def write(self, data: bytes) -> None:
        self._link.write(data)

    async def promote(self) -> None:
        pass

    async def destroy(self) -> Ending:
        """It removes its folder first. If that takes too long, it goes on alone."""
        self._link.close()
        deadline = time.monotonic() + watched.ANSWER_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        assert self._process.stderr
        with self._process.stderr as stderr:
            os.set_blocking(stderr.fileno(), False)
            return Ending(stderr=(stderr.read() or b"").decode(errors="replace"))


def _id_maps(mappings: Mappings) -> list[list[str]]:
    """The commands that give a watcher's namespace the same ids as a sandbox's."""
    return [
        [
            str(locate(f"new{key[:3]}map")),
            *(str(row[name]) for row in rows for name in ("containerID", "hostID", "size")),
        ]
        for key, rows in mappings.items()
    ]


class FolderVolume(watched.WatchedVolume):
    def __init__(self, folder: Path, mappings: Mappings) -> None:
        super().__init__(WatcherProcess(), VolumeMount("folder", f"{folder}/files"))
        self._folder, self._mappings = folder, mappings

    async def remove(self) -> None:
        await super().remove()
        with suppress(BackendError):  # someone may have killed its watcher
            await remove_orphan(self._folder, self._mappings)


async def create(spec: Spec, mappings: Mappings) -> FolderVolume:
    parent = await in_thread(lambda: disk_folder(spec.disk_folder))
    volume = FolderVolume(folder := parent / state.new_name(), mappings)
    arguments = {"id_maps": _id_maps(mappings), "watching": watched.watching(spec)}
    await volume.begin(watched.order("hold", folder=str(folder), **arguments), spec, parent)
    return volume


async def sweep(chosen: str | None) -> list[str]:
    """Remove the folders that have lost their watchers, as in a power cut."""
    if not (found := await in_thread(lambda: _abandoned(disk_folder(chosen, make=False)))):
        return []
    mappings = await in_thread(subordinate_mappings)
    return [str(folder) for folder in found if await remove_orphan(folder, mappings)]


def _abandoned(parent: Path) -> list[Path]:
    found = []
    for folder in sorted(parent.glob(_PATTERN)):
        with suppress(OSError), state.locked(str(folder)) as lock:
            # A watcher makes its folder, locks it, and only then makes the one inside.
            info = os.fstat(lock)
            is_old = time.time() - info.st_mtime >= state.GRACE_SECONDS
            if info.st_uid == os.geteuid() and (is_old or os.listdir(lock) == ["files"]):
                found.append(folder)
    return found


async def remove_orphan(folder: Path, mappings: Mappings) -> bool:
    """Remove a folder whose watcher has been killed. Returns whether it did."""
    if not await in_thread(folder.exists):
        return False
    remover = WatcherProcess()
    try:
        remover.write(
            watched.order("hold", folder=str(folder), id_maps=_id_maps(mappings), watching=None)
        )
        await remover.read()
    finally:
        await asyncio.shield(remover.destroy())
    return not await in_thread(folder.exists)
