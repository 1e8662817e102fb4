"""The Backend protocol on a Docker daemon, or on Podman through the same API."""

from __future__ import annotations

import asyncio
import platform
import re
import secrets
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any, TypeVar

from ...errors import BackendError
from ...limits import Limits
from ...spec import WORKSPACE, Spec, VolumeMount
from ...tasks import in_thread, log
from .. import policy
from ..base import Engine, Sandbox, Volume
from ..profiles import APPARMOR_NAME
from ..threads import in_daemon_thread
from ..volumes import loop, watched
from . import podman, restrictions, selinux
from .api import CALL_SECONDS, Api, EngineError, EngineLost
from .container import Container, remove
from .endpoint import DOCKER, PODMAN, Endpoint, find_endpoint
from .events import Events
from .host import Host
from .images import PinnedImage, has_image, provide_image
from .sweep import sweep

T = TypeVar("T")

_NO_PROFILE = re.compile(policy.NO_PROFILE)
_NO_PROGRAM = re.compile(policy.NO_PROGRAM)
_WATCHER_LIMITS = Limits(memory="256m", pids=16)


class DockerBackend:
    # Set by `open`.
    _spec: Spec
    _host: Host
    _image: PinnedImage

    def __init__(self, find: Callable[[], Endpoint] = find_endpoint, owner: str = "") -> None:
        self._find = find
        self._owner = owner or secrets.token_hex(8)
        self._connection: tuple[Api, Events] | None = None
        self._apparmor = False
        self._restoring: asyncio.Task[PinnedImage] | None = None
        self._launches: set[asyncio.Task[Any]] = set()  # `close` waits for these
        self._background: set[asyncio.Task[Any]] = set()  # and cancels these

    async def open(self, spec: Spec) -> Engine:
        engine = await self.inspect(spec)
        self.check_restrictions()
        api, _ = await self._connect()
        self._image = image = await provide_image(api, spec.image)
        if image.platform != self._host.platform:
            log.warning(
                "The image %s is for %s and the engine is %s, so it runs slowly under emulation, "
                "or not at all. Pull or build it with --platform %s.",
                *(image.name, image.platform, self._host.platform, self._host.platform),
            )
        facts = {**engine.facts, "apparmor": await self._choose_apparmor(), "image": image.name}
        return replace(engine, facts=facts, image_id=image.id)

    async def inspect(self, spec: Spec) -> Engine:
        api, _ = await self._connect()
        if spec.mounts and api.endpoint.remote:
            raise BackendError(
                f"mounts cannot be used with the remote engine at {api.endpoint.url}: it would "
                "mount its own folders, not these. Upload the files instead."
            )
        self._spec = spec
        self._host = host = await _inspect_host(api, spec)
        if host.selinux:
            await in_thread(lambda: selinux.warn_of_unreadable(spec.mounts))
        facts = {
            "engine": f"{api.endpoint.product} {host.version}",
            "address": api.endpoint.url,
            "engine's system": f"{host.system}, {host.platform}, Linux {host.machine[1]}",
            "storage": host.storage,
            "cgroup": host.cgroup,
            **({"selinux": "enabled"} if host.selinux else {}),
            "user namespace": host.user_namespace,
            "runtime": f"{host.runtime} (gVisor)" if host.gvisor else host.runtime,
        }
        name, remote = api.endpoint.product.lower(), api.endpoint.remote
        return Engine(name, host.memory, host.cpus, remote, facts, gvisor=host.gvisor)

    def check_restrictions(self) -> None:
        restrictions.require(restrictions.lacking(self._host), self._spec, self._host)

    async def has_image(self) -> bool:
        api, _ = await self._connect()
        return await has_image(api, self._spec.image)

    async def start(self, *, full_share: bool = False, spec: Spec | None = None) -> Sandbox:
        return await self._start(spec or self._spec, full_share, is_watcher=False)

    async def _start(self, spec: Spec, full_share: bool, is_watcher: bool) -> Container:
        try:
            try:
                return await self._launch(spec, full_share, is_watcher)
            except EngineError as refusal:
                if "no such image" not in refusal.reason.lower():
                    raise
            await self._restore_image()
            return await self._launch(spec, full_share, is_watcher)
        except EngineError as refusal:
            raise self._explain(refusal, spec) from None

    async def create_volume(self, spec: Spec) -> Volume:
        if await self._shares_devices() and await in_thread(loop.available):
            return await loop.create(spec)
        own = Spec(("python", *watched.ARGUMENTS), _WATCHER_LIMITS, waive=spec.waive)
        remote = (await self.reach()).remote
        watcher = await self._start(own, True, is_watcher=True)
        volume = watched.WatchedVolume(watcher, VolumeMount("container", watcher.id))
        order = watched.order("watch", root=WORKSPACE, **watched.watching(spec, remote=remote))
        await volume.begin(order, spec, "the engine's volumes", remote=remote)
        return volume

    async def _shares_devices(self) -> bool:
        """Whether the daemon would mount this machine's loop device, and see our uids on it."""
        host, endpoint = self._host, await self.reach()
        is_here = not endpoint.remote and host.machine == (platform.node(), platform.release())
        # Podman's API takes no options for a volume that has no name.
        return is_here and host.user_namespace == "none" and not host.podman

    async def sweep(self, disk_folder: str | None = None) -> list[str]:
        api, _ = await self._connect()
        return await sweep(api)

    async def close(self) -> None:
        while self._launches:
            await asyncio.wait(self._launches)
        if self._connection is not None:
            await self._connection[1].close()
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)

    async def reach(self) -> Endpoint:
        """Where the engine answered, and which product it is."""
        api, _ = await self._connect()
        return api.endpoint

    async def _connect(self) -> tuple[Api, Events]:
        if self._connection is None:
            api = await in_daemon_thread(lambda: Api(self._find()))  # reads contexts and TLS keys
            await api.negotiate()

            def on_stray(name: str) -> None:
                _spawn(self._background, remove(api, name, force=True))

            self._connection = self._connection or (api, Events(api, self._owner, on_stray))
        return self._connection

    async def _choose_apparmor(self) -> str:
        if not self._host.apparmor:
            return "none"
        # By trial: only root on the daemon's own machine can list the loaded profiles.
        self._apparmor = True
        try:
            trial = await self._launch(self._spec)
        except EngineError as refusal:
            if not _NO_PROFILE.search(refusal.reason):
                raise self._explain(refusal, self._spec) from None
            self._apparmor = False
            if self._host.podman:
                await self._warn_of_denied_signals()
            default = "containers-default" if self._host.podman else "docker-default"
            return f"{default} ({APPARMOR_NAME} is not loaded)"
        await asyncio.shield(_spawn(self._launches, trial.destroy()))
        return APPARMOR_NAME

    async def _warn_of_denied_signals(self) -> None:
        api, _ = await self._connect()
        trial = await self.start(spec=replace(self._spec, command=podman.TRY_SIGNAL))
        try:
            if await api.while_alive(trial.read()):
                log.warning(podman.SIGNALS_DENIED)
        finally:
            await asyncio.shield(_spawn(self._launches, trial.destroy()))

    async def _launch(
        self, spec: Spec, full_share: bool = False, is_watcher: bool = False
    ) -> Container:
        # The daemon finishes a request even when its sender hangs up, so none is cut short.
        container = Container(*await self._connect())
        config = self._config(spec, full_share, is_watcher)
        launch = _spawn(self._launches, self._create_and_start(container, spec, config))
        try:
            await asyncio.shield(launch)
        except asyncio.CancelledError:
            await asyncio.shield(_spawn(self._launches, _undo(launch, container)))
            raise
        return container

    def _config(self, spec: Spec, full_share: bool, is_watcher: bool) -> dict[str, Any]:
        policy.require_image(spec, self._image.id)
        apparmor = self._apparmor and not is_watcher  # our profile denies every capability
        config = restrictions.container_config(
            spec, self._host, self._image, self._owner, apparmor=apparmor
        )
        if is_watcher:
            restrictions.for_watcher(config)
        if full_share and "CpuShares" in config["HostConfig"]:
            config["HostConfig"]["CpuShares"] = policy.FULL_SHARES
        return podman.adapt(config, spec, self._host) if self._host.podman else config

    async def _create_and_start(self, container: Container, spec: Spec, config: Any) -> None:
        if self._host.selinux:
            selinux.label_snapshot(spec.mounts)
        try:
            dropped = restrictions.dropped_restrictions(await container.create(config))
            if self._host.podman:
                dropped |= podman.dropped_restrictions(config, await container.inspect())
            restrictions.require(dropped, spec, self._host)
            await container.start()
        except EngineLost:
            # The caller has waited long enough; the request is there for when the daemon wakes.
            _spawn(self._background, container.destroy())
            raise
        except Exception:
            await container.destroy()
            raise

    async def _restore_image(self) -> None:
        """Someone removed the image, as `docker image prune -a` does when no sandbox is running."""
        api, _ = await self._connect()
        if self._restoring is None or self._restoring.done():
            self._restoring = _spawn(self._background, provide_image(api, self._spec.image))
        restoring = self._restoring
        await asyncio.wait((restoring,), timeout=CALL_SECONDS)
        if not restoring.done():
            raise policy.image_on_its_way(self._image.name)
        self._image = restoring.result()

    def _explain(self, refusal: EngineError, spec: Spec) -> BackendError:
        reason = refusal.reason
        if _NO_PROGRAM.search(reason):
            return policy.no_program(self._image.name, spec)
        fix = "Check the pool's settings, and the daemon's log."
        if self._apparmor and _NO_PROFILE.search(reason):
            fix = f"Load the AppArmor profile {APPARMOR_NAME} again."
        elif self._host.podman and "seccomp" in reason:
            fix = "Podman reads the profile by its path, so put a copy there on its machine."
        elif self._host.gvisor:
            fix = "Check that `docker run --runtime` works; runsc may need --network=none."
        product = PODMAN if self._host.podman else DOCKER
        return BackendError(f"{product} could not start a sandbox: {reason}. {fix}")


async def _inspect_host(api: Api, spec: Spec) -> Host:
    info = await api.get("/info")
    if api.podman:
        return podman.correct_host(Host.from_info(info, None), await api.podman_info(), spec)
    return Host.from_info(info, spec.runtime)


async def _undo(launch: asyncio.Task[None], container: Container) -> None:
    await asyncio.wait((launch,))
    # One that failed has cleaned up after itself.
    if launch.cancelled() or launch.exception() is None:
        await container.destroy()


def _spawn(group: set[asyncio.Task[Any]], work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.ensure_future(work)
    group.add(task)
    task.add_done_callback(group.discard)
    # Whoever wanted its error may have been cancelled, and asyncio would log it as forgotten.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task
