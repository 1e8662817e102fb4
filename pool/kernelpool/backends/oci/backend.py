"""The Backend protocol on an OCI runtime."""

from __future__ import annotations

import asyncio
import os
import re
from dataclasses import replace

from ...errors import BackendError
from ...image.folders import has_default
from ...spec import Spec
from ...tasks import Tasks, in_thread
from .. import policy
from ..base import Engine, Sandbox, Volume
from ..profiles import APPARMOR_NAME
from ..threads import in_daemon_thread
from ..volumes import loop
from . import folders, plans, state
from .cgroups import RESTRICTIONS
from .fork_server import ForkServer
from .host import Host
from .images import provide_root
from .roots import Root
from .runtime import cause
from .sandbox import OciSandbox, RuntimeFailed, remove_orphan
from .shim import COMMAND_SECONDS

_WHO = "The embedded backend"


class OciBackend:
    # Set by `open`.
    _spec: Spec
    _host: Host
    _root: Root

    def __init__(self) -> None:
        self._apparmor = False
        self._pid = os.getpid()
        self._server = ForkServer()
        self._restoring: asyncio.Future[Root] | None = None
        self._removals = Tasks()  # `close` waits for these

    async def open(self, spec: Spec) -> Engine:
        engine = await self.inspect(spec)
        self.check_restrictions()
        self._root = root = await self._provide_root()
        facts = {**engine.facts, "apparmor": await self._choose_apparmor(), "image": root.name}
        return replace(engine, facts=facts, image_id=root.id)

    async def inspect(self, spec: Spec) -> Engine:
        self._spec, self._pid = spec, os.getpid()
        self._host = host = await in_daemon_thread(lambda: Host.detect(spec.runtime))
        runtime = host.runtime
        facts = {
            "engine": f"embedded, {runtime.kind} {runtime.version}",
            "cgroup": host.cgroups.version,
            "user namespace": "rootless" if host.id_mappings else "none",
            "runtime": f"{runtime.kind} (gVisor)" if runtime.gvisor else runtime.kind,
        }
        return Engine("oci", host.memory, host.cpus, False, facts, gvisor=runtime.gvisor)

    def check_restrictions(self) -> None:
        policy.refuse_without(self._host.lacks, self._spec, _WHO, self._host.lacks)

    async def has_image(self) -> bool:
        # A named one is never pulled, so its lack is `open`'s error.
        return self._spec.image is not None or await in_thread(has_default)

    async def start(self, *, full_share: bool = False, spec: Spec | None = None) -> Sandbox:
        if os.getpid() != self._pid:
            raise BackendError("This pool belongs to the parent process. Open a new one here.")
        root, spec = self._root.path, spec or self._spec
        try:
            try:
                return await self._launch(spec, full_share)
            except RuntimeFailed:
                if await in_thread(root.is_dir):
                    raise
            await self._restore_root()
            return await self._launch(spec, full_share)
        except RuntimeFailed as failure:
            raise self._explain(failure) from None

    async def create_volume(self, spec: Spec) -> Volume:
        if await in_thread(loop.available):
            return await loop.create(spec)
        return await folders.create(spec, self._host.id_mappings)

    async def sweep(self, disk_folder: str | None = None) -> list[str]:
        names = await in_thread(lambda: sorted(state.folder().glob(f"{state.PREFIX}*")))
        removed = [
            path.name.removeprefix(state.PREFIX) for path in names if await remove_orphan(str(path))
        ]
        return removed + await folders.sweep(disk_folder)

    async def close(self) -> None:
        if self._restoring is not None:
            self._restoring.cancel()
        await self._removals.wait()
        await self._server.aclose()

    async def _provide_root(self) -> Root:
        return await in_daemon_thread(lambda: provide_root(self._host, self._spec.image))

    async def _restore_root(self) -> None:
        """Someone has emptied the cache."""
        if self._restoring is None or self._restoring.done():
            self._restoring = asyncio.ensure_future(self._provide_root())
            # Its callers may all have given up, and asyncio would log an error as forgotten.
            self._restoring.add_done_callback(lambda done: done.cancelled() or done.exception())
        restoring = self._restoring
        await asyncio.wait((restoring,), timeout=COMMAND_SECONDS)
        if not restoring.done():
            raise policy.image_on_its_way(self._root.name)
        self._root = restoring.result()

    async def _choose_apparmor(self) -> str:
        if not self._host.apparmor:
            return "none"
        # By trial: only root can list the loaded profiles.
        self._apparmor = True
        try:
            trial = await self._launch(self._spec)
        except RuntimeFailed as failure:
            if not re.search(policy.NO_PROFILE, str(failure)):
                raise self._explain(failure) from None
            self._apparmor = False
            return f"unconfined ({APPARMOR_NAME} is not loaded)"
        await self._remove(trial)
        return APPARMOR_NAME

    async def _launch(self, spec: Spec, full_share: bool = False) -> OciSandbox:
        policy.require_image(spec, self._root.id)
        host, name = self._host, state.new_name()
        try:
            plan = await in_thread(
                lambda: plans.for_sandbox(name, spec, host, self._root, apparmor=self._apparmor)
            )
        except OSError as error:
            raise RuntimeFailed(str(error)) from error
        resources = plan["config"]["linux"]["resources"]
        if full_share and "shares" in resources.get("cpu", ()):
            resources["cpu"]["shares"] = policy.FULL_SHARES
        sandbox = OciSandbox(plan, server=self._server)
        try:
            await sandbox.created()
            fix = f"use another runtime, as {host.runtime.kind} took the limit and did not set it"
            dropped = await in_thread(lambda: host.cgroups.not_applied(name, resources))
            policy.refuse_without(dropped, spec, _WHO, dict.fromkeys(RESTRICTIONS, fix))
            await sandbox.start()
        except BaseException:
            await self._remove(sandbox)
            raise
        return sandbox

    async def _remove(self, sandbox: OciSandbox) -> None:
        await asyncio.shield(self._removals.spawn(sandbox.destroy()))

    def _explain(self, failure: RuntimeFailed) -> BackendError:
        if re.search(policy.NO_PROGRAM, str(failure)):
            return policy.no_program(self._root.name, self._spec)
        why = cause(str(failure))
        fix = self._host.fix(why)
        if self._apparmor and re.search(policy.NO_PROFILE, why):
            fix = f"Load the AppArmor profile {APPARMOR_NAME} again."
        return BackendError(f"{self._host.runtime.kind} could not start a sandbox: {why}. {fix}")
