"""A workspace on disk in a cluster: a claim on a storage class, or else the node's own disk."""

from __future__ import annotations

import asyncio
import secrets

from ...errors import BackendError
from ...spec import Spec, VolumeMount
from ...tasks import log, settled
from ..base import Volume
from .api import Api, Json


class NodeVolume(Volume):
    """An emptyDir. It is part of its pod, so the files are copied to the next one."""

    usable = False

    def __init__(self) -> None:
        super().__init__(VolumeMount("node", ""))

    async def remove(self) -> None:
        pass


class ClaimVolume(Volume):
    """Each pod checks that its file system is no larger than was claimed, unless that is waived."""

    def __init__(self, api: Api, spec: Spec) -> None:
        # Chosen here, so that it can be deleted even if the answer to its creation never comes.
        super().__init__(VolumeMount("claim", f"kernelpool-{secrets.token_hex(8)}"))
        self.hard = "disk" not in spec.waive
        self._api = api
        self._spec = spec

    async def create(self, metadata: Json) -> None:
        claim = {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": metadata | {"name": self.mount.source},
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "storageClassName": self._spec.storage_class,
                "resources": {"requests": {"storage": str(self._spec.limits.disk)}},
            },
        }
        # The server finishes a request even when its sender hangs up, so none is cut short.
        creation = asyncio.ensure_future(self._api.call("POST", self._api.claims, body=claim))
        try:
            await asyncio.shield(creation)
        except BaseException:
            await settled(creation, None)
            creation.exception()
            await self.remove()
            raise

    async def can_hand_over(self) -> bool:
        """It is gone with the pool's Job, as after a long break in the link to the cluster."""
        try:
            claim = await self._api.call("GET", f"{self._api.claims}/{self.mount.source}")
            self.usable = "deletionTimestamp" not in claim["metadata"]
        except BackendError as error:
            self.usable = getattr(error, "status", 0) != 404
        return self.usable

    async def remove(self) -> None:
        try:
            await self._api.delete(self._api.claims, self.mount.source)
        except BackendError as error:
            log.info("The claim %s goes with the pool's Job: %s", self.mount.source, error)
