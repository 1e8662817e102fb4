"""One watch on all the pods of a pool."""

from __future__ import annotations

import asyncio
import random
from contextlib import aclosing, suppress

from ...errors import BackendError
from ...tasks import log
from .api import Api, Unreachable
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
                # A balancer may cut a connection. Only the listing shows that the server is away.
                with suppress(Unreachable):
                    while self._version and await self._follow():
                        await asyncio.sleep(_RETRY_SECONDS / 10)
                await asyncio.sleep(_RETRY_SECONDS / 10)
                await self.catch_up()
            except BackendError as error:
                log.debug("The watch on the pods broke: %s", error)
                self.failure, self._version = error, ""
                for status in self.pods.values():
                    status.wake()
                await asyncio.sleep(_RETRY_SECONDS * random.uniform(0.5, 1.5))

    async def _follow(self) -> bool:
        """Returns whether the next watch can go on from where this one has ended."""
        query = self._query | {"resourceVersion": self._version, "allowWatchBookmarks": "1"}
        async with aclosing(self._api.watch(self._api.pods, query)) as events:
            async for event in events:
                if event["type"] == "ERROR":  # the version is too old
                    return False
                pod = event["object"]
                self._version = pod["metadata"]["resourceVersion"]
                if status := self.pods.get(pod["metadata"].get("name")):
                    status.update(pod, deleted=event["type"] == "DELETED")
        return True
