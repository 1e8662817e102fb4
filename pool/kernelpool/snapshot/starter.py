"""Starts a pool's sandboxes: from the snapshot where it can, and otherwise in the normal way."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import replace

from ..backends.base import Backend, Engine, ImageChanged, Sandbox, Volume
from ..config import Settings
from ..errors import BackendError
from ..kernel import Kernel, launch
from ..spec import Spec
from ..tasks import in_thread, log
from . import cache, making
from .cache import Snapshot
from .recipe import NoSnapshot, Recipe, SnapshotFailed, check_fit, recipe_for

MOST_FAILURES = 3  # in a row, of copies where a normal start then worked


class Starter:
    def __init__(self, backend: Backend, engine: Engine, spec: Spec, settings: Settings) -> None:
        self._backend, self._engine, self._spec, self._settings = backend, engine, spec, settings
        self._snapshot: Snapshot | None = None
        self._reason: NoSnapshot | None = None  # why there is none
        self._has_logged = self._has_worked = False
        self._failures = 0

    @property
    def status(self) -> str:
        return f"off: {self._reason}" if self._reason else "on"

    async def open(self) -> None:
        """Find the snapshot, or make it. Only with snapshot=True is it an error to have none."""
        try:
            try:
                recipe = recipe_for(self._settings, self._spec, self._engine)
                self._snapshot = await self._provide(recipe)
            except (OSError, BackendError) as error:
                raise SnapshotFailed(f"it could not be made ({error})") from error
            check_fit(self._snapshot.contents, self._settings, self._spec)
        except NoSnapshot as reason:
            self._turn_off(reason)
            if self._settings.snapshot is True:
                raise BackendError(
                    f"The pool cannot use a startup snapshot: {reason}. "
                    "With snapshot='auto' it starts its sandboxes without one."
                ) from None

    async def start(self, needed: asyncio.Event, inherited: Volume | None = None) -> Kernel:
        """A kernel that is ready for a lease. Failing or cancelled, this leaves no sandbox.

        It owns the volume that is made for it. An `inherited` one stays the caller's.
        """
        if inherited:
            (needed := asyncio.Event()).set()
            return await self._start(needed, inherited, inherited=True)
        if not self._spec.limits.disk:
            return await self._start(needed, None)
        volume = await self._backend.create_volume(self._spec)
        try:
            kernel = await self._start(needed, volume)
        except BaseException:
            await asyncio.shield(volume.remove())
            raise
        kernel.volume = volume
        return kernel

    async def _start(
        self, needed: asyncio.Event, volume: Volume | None, inherited: bool = False
    ) -> Kernel:
        failure, spec = None, replace(self._spec, volume=volume.mount if volume else None)

        async def warm(sandbox: Sandbox, loaded: list[str] | None) -> Kernel:
            settings, remote = self._settings, self._engine.remote
            return await launch.start_kernel(
                sandbox, settings, remote, needed, loaded, volume, inherited
            )

        if snapshot := self._snapshot:
            try:
                kernel = await warm(
                    await self._start_copy(snapshot, spec, needed), snapshot.contents.modules
                )
                self._has_worked, self._failures = True, 0
                return kernel
            except launch.CopyFailed as error:
                failure = error
        sandbox = await self._backend.start(full_share=needed.is_set(), spec=spec)
        kernel = await warm(sandbox, None)
        if failure and self._snapshot:
            self._failures += 1
            if self._failures >= MOST_FAILURES:
                if not failure.__cause__:  # the engine started it, so the fault is the file's
                    self._snapshot.distrust()
                self._turn_off(SnapshotFailed(str(failure)))
        # Only now: where no sandbox can start, the snapshot is not what the user must hear of.
        if self._reason and not self._has_logged:
            self._has_logged = True
            level = logging.WARNING if isinstance(self._reason, SnapshotFailed) else logging.INFO
            log.log(level, "Sandboxes start without a snapshot: %s", self._reason)
        return kernel

    def close(self) -> None:
        if self._snapshot:
            self._snapshot.close()
        self._snapshot = None

    async def _provide(self, recipe: Recipe) -> Snapshot:
        async with cache.entry(recipe.key) as entry:
            if found := entry.find():
                return found
            log.info("Making a startup snapshot, once for these settings and this boot")
            await in_thread(cache.prune)
            return await making.make(entry, recipe, self._backend, self._spec, self._settings)

    async def _start_copy(self, snapshot: Snapshot, spec: Spec, needed: asyncio.Event) -> Sandbox:
        spec = making.copy_spec(spec, snapshot.path, self._engine.image_id)
        try:
            if not snapshot.is_intact():
                raise BackendError(f"{snapshot.path} was removed or changed")
            return await self._backend.start(full_share=needed.is_set(), spec=spec)
        except BackendError as error:
            if isinstance(error, ImageChanged) or not snapshot.is_intact():
                self._failures = MOST_FAILURES
            elif self._has_worked:
                raise  # the engine's own trouble, which a second start would only wait for again
            raise launch.CopyFailed(str(error)) from error

    def _turn_off(self, reason: NoSnapshot) -> None:
        self.close()
        self._reason = reason
