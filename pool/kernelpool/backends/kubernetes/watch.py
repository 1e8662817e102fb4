"""One watch on all the pods of a pool."""

from __future__ import annotations

import asyncio
import random
from contextlib import aclosing

from ...errors import BackendError
from ...tasks import log
from .api import Api
from .status import Status

_RETRY_SECONDS = 1.0


class Watch:
    def __init__(self, api: Api, selector: str) -> None:
        self.pods: dict[str, Status] = {}
        self.failure: BackendError | None = None  # while there is no news, why
        self._api = api
        self._query = {"labelSelector": selector}
        self._version = ""

    async def catch_up(self) -> None:
        # A pod that is made during the call may be missing from the answer.
        expected = {name for name, status in self.pods.items() if status.known}
        listing = await self._api.call("GET", self._api.pods, self._query)
        found = {pod["metadata"]["name"]: pod for pod in listing.get("items") or ()}
        for name, status in self.pods.items():
            status.update(found.get(name), deleted=name in expected and name not in found)
        self._version = listing.get("metadata", {}).get("resourceVersion", "")
        self.failure = None

    async def run(self) -> None:
        while True:
            try:
                await self._follow()
                await asyncio.sleep(_RETRY_SECONDS / 10)
                await self.catch_up()
            except BackendError as error:
                log.debug("The watch on the pods broke: %s", error)
                self.failure, self._version = error, ""
                for status in self.pods.values():
                    status.wake()
                await asyncio.sleep(_RETRY_SECONDS * random.uniform(0.5, 1.5))

    async def _follow(self) -> None:
        if not self._version:
            return
        query = self._query | {"resourceVersion": self._version}
        async with aclosing(self._api.watch(self._api.pods, query)) as events:
            async for event in events:
                if event["type"] == "ERROR":  # the version is too old
                    return
                pod = event["object"]
                if status := self.pods.get(pod["metadata"].get("name")):
                    status.update(pod, deleted=event["type"] == "DELETED")
