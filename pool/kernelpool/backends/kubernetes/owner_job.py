"""Has the cluster itself remove a pool's pods once their owner is dead.

A bare pod is never collected, even after it has ended. So the pods belong to a Job that runs
nothing, and whose deadline the pool keeps moving. When it stops, the Job fails and is deleted, and
its pods with it: those that were never scheduled too.
"""

from __future__ import annotations

import asyncio
import math
import secrets
import time

from ...errors import BackendError
from ...tasks import log
from .api import Api, ClusterError, Json

TERM_SECONDS = 60
_RENEW_SECONDS = TERM_SECONDS / 4


class OwnerJob:
    def __init__(self, api: Api, labels: dict[str, str], pod_spec: Json) -> None:
        self._api = api
        self._labels = labels
        self._pod_spec = pod_spec
        self._lock = asyncio.Lock()
        self._name = self._uid = ""
        self._made = self._renewed = -math.inf

    async def reference(self) -> Json:
        """For a new pod's ownerReferences."""
        async with self._lock:
            if abs(time.time() - self._renewed) >= _RENEW_SECONDS:
                # The wall clock goes on, as the cluster's does, while this machine sleeps.
                now = time.time()
                if not (self._uid and await self._extend()):
                    await self._create()
                self._renewed = now
        return {"apiVersion": "batch/v1", "kind": "Job", "name": self._name, "uid": self._uid}

    def invalidate(self) -> None:
        """Have the next `reference` ask whether the Job is still there."""
        self._renewed = -math.inf

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(_RENEW_SECONDS / 3)
            try:
                await self.reference()
            except BackendError as error:
                log.info("The pool's Job was not renewed: %s", error)

    async def release(self) -> None:
        if self._name:
            await self._api.delete(self._api.jobs, self._name)

    async def _create(self) -> None:
        self._name, self._uid = f"kernelpool-{secrets.token_hex(8)}", ""
        self._made = time.time()
        job = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": self._name, "labels": self._labels},
            "spec": {
                "parallelism": 0,
                "completions": 1,
                "activeDeadlineSeconds": TERM_SECONDS,
                "ttlSecondsAfterFinished": 0,
                "template": {"spec": self._pod_spec},
            },
        }
        self._uid = (await self._api.call("POST", self._api.jobs, body=job))["metadata"]["uid"]

    async def _extend(self) -> bool:
        age = max(math.ceil(time.time() - self._made), 0)
        change = {"spec": {"activeDeadlineSeconds": age + TERM_SECONDS}}
        try:
            job = await self._api.call("PATCH", f"{self._api.jobs}/{self._name}", body=change)
        except ClusterError as refusal:
            if refusal.status != 404:
                raise
            return False
        conditions = job.get("status", {}).get("conditions") or ()
        failed = any(c["type"] in ("Failed", "FailureTarget") for c in conditions)
        return not failed and "deletionTimestamp" not in job["metadata"]
