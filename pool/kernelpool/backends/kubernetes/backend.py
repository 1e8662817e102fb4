"""The Backend protocol on a Kubernetes cluster."""

from __future__ import annotations

import asyncio
import math
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from ...errors import BackendError
from ...spec import LABEL, Spec, VolumeMount
from ...tasks import Tasks, log
from ..base import Engine, Sandbox, Volume
from . import restrictions
from .api import Api
from .credentials import load_credentials
from .owner_job import OwnerJob
from .pod import Pod
from .policy_check import Launch, policy_gap
from .volumes import ClaimVolume, NodeVolume
from .watch import Watch

# A namespace's user cannot see how large the cluster is, and that changes anyway.
DEFAULT_SESSIONS = 100
_CPUS = 8
_DELETE_RETRY_SECONDS = 2


class KubernetesBackend:
    # Set by `open`.
    _spec: Spec
    _watch: Watch

    def __init__(self) -> None:
        self._owner = secrets.token_hex(8)
        self._api: Api | None = None
        self._job: OwnerJob | None = None
        self._gaps: dict[str, str] = {}  # the missing restrictions that are not a single node's
        self._undeleted: set[str] = set()
        self._removals = Tasks()
        self._background: list[asyncio.Task[None]] = []

    async def open(self, spec: Spec) -> Engine:
        _check(spec)
        if spec.limits.disk:  # for the trials, which need no claim
            spec = replace(spec, volume=VolumeMount("node", ""))
        self._spec = spec
        api = await self._connect(spec.namespace)
        version = (await api.call("GET", "/version")).get("gitVersion")
        self._watch = Watch(api, f"{LABEL}={self._owner}")
        await self._watch.catch_up()
        self._job = OwnerJob(api, {LABEL: self._owner}, restrictions.pod_spec(spec))
        loops = (self._watch.run(), self._job.keep_alive(), self._retry_deletions(api))
        self._background = [asyncio.ensure_future(loop) for loop in loops]

        # A trial, so that one refusal names all that is missing.
        async with self._trial() as launch:
            pod = await launch("sandbox", restrictions.confinement(spec))
            gaps = restrictions.reported_gaps(await pod.answer())
        self._gaps = restrictions.foreseen_gaps(spec)
        async with self._trial() as launch:
            if gap := await policy_gap(launch):
                self._gaps["network-policy"] = gap
        restrictions.require(gaps | self._gaps, spec)
        facts = {
            "engine": f"Kubernetes {version}",
            "namespace": api.namespace,
            "runtime": spec.runtime or "the cluster's default",
            "network policy": self._gaps.get("network-policy", "enforced"),
            "file count": "bounded only by the memory limit",
            "image": str(spec.image),
        }
        memory = spec.limits.memory * DEFAULT_SESSIONS // 2
        cpus = max(_CPUS, math.ceil(2 * spec.limits.cpus))
        return Engine("kubernetes", memory, cpus, remote=True, facts=facts)

    async def start(self, *, full_share: bool = False, spec: Spec | None = None) -> Sandbox:
        spec = spec or self._spec
        pod = await self._launch("sandbox", restrictions.confinement(spec), spec)
        try:
            gaps = restrictions.reported_gaps(await pod.answer())
            restrictions.require(gaps | self._gaps, spec)
        except BaseException:
            await self._remove(pod)
            raise
        return pod

    async def create_volume(self, spec: Spec) -> Volume:
        if not spec.storage_class:
            return NodeVolume()
        assert self._api
        volume = ClaimVolume(self._api, spec)
        await volume.create(await self._metadata("workspace"))
        return volume

    async def sweep(self, disk_folder: str | None = None) -> list[str]:
        """The cluster does this too, a minute after an owner's death, by way of the OwnerJob."""
        api = await self._connect()
        live = ",".join(f"status.phase!={phase}" for phase in ("Pending", "Running", "Unknown"))
        query = {"labelSelector": f"{LABEL},{restrictions.ROLE}", "fieldSelector": live}
        ended = (await api.call("GET", api.pods, query)).get("items") or ()
        names = [pod["metadata"]["name"] for pod in ended]
        return [name for name in names if await api.delete(api.pods, name)]

    async def close(self) -> None:
        await self._removals.wait()
        for task in self._background:
            task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        if self._job:
            with suppress(BackendError):  # it expires by itself
                await self._job.release()
        if self._api:
            await self._api.close()

    async def _connect(self, namespace: str | None = None) -> Api:
        if not self._api:
            self._api = Api(await load_credentials(), namespace)
        return self._api

    async def _metadata(self, role: str) -> dict[str, object]:
        assert self._job
        return {
            "labels": {LABEL: self._owner, restrictions.ROLE: role},
            "ownerReferences": [await self._job.reference()],
        }

    async def _launch(self, role: str, order: bytes, spec: Spec) -> Pod:
        assert self._api and self._job
        metadata = await self._metadata(role)
        pod = Pod(self._api, self._watch, self._undeleted)
        try:
            await pod.start(metadata, restrictions.pod_spec(spec), order)
        except BaseException:
            if pod.status.deleted:  # as it is at once, if someone has deleted its Job
                self._job.invalidate()
            await self._remove(pod)
            raise
        return pod

    @asynccontextmanager
    async def _trial(self) -> AsyncIterator[Launch]:
        """Launches pods that are removed afterwards."""
        pods = []

        async def launch(role: str, order: bytes) -> Pod:
            pods.append(await self._launch(role, order, self._spec))
            return pods[-1]

        try:
            yield launch
        finally:
            await self._remove(*pods)

    async def _remove(self, *pods: Pod) -> None:
        """It goes on if the caller is cancelled."""
        if pods:
            await asyncio.wait([self._removals.spawn(pod.destroy()) for pod in pods])

    async def _retry_deletions(self, api: Api) -> None:
        while True:
            await asyncio.sleep(_DELETE_RETRY_SECONDS)
            try:
                for name in list(self._undeleted):
                    await api.delete(api.pods, name)
                    self._undeleted.discard(name)
            except BackendError as error:
                log.debug("Some pods are not deleted yet: %s", error)


def _check(spec: Spec) -> None:
    if not spec.image:
        raise BackendError(
            "A cluster needs an image that its nodes can pull. Run `kernelpool image build "
            "--tag REGISTRY/NAME --push`, and set image to what it prints."
        )
    if spec.mounts:
        raise BackendError(
            "mounts cannot be used with a cluster: its nodes do not have these folders. "
            "Upload the files instead, or put them into the image."
        )
