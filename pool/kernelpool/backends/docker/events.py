"""How each of a pool's containers ended, from the daemon's stream of events.

A container removes itself when it exits, which leaves nothing to inspect afterwards.
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ...errors import BackendError
from ...spec import LABEL
from .api import Api
from .http import Response

_MEND_SECONDS = 1.0


@dataclass
class Fate:
    exit_code: int | None = None
    oom: bool = False
    removed: bool = False
    # Set once there is no more to learn: it was removed, or the stream of events broke.
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    unwatched: bool = False  # the stream broke, and it has not been seen running since


class Events:
    """One subscription for all the containers that carry `owner` in their label.

    `on_stray` gets the name of each that may exist, though nothing holds it any more.
    """

    def __init__(self, api: Api, owner: str, on_stray: Callable[[str], None]) -> None:
        self._api = api
        self._owner = owner
        self._on_stray = on_stray
        self._fates: dict[str, Fate] = {}
        self._left_behind: list[str] = []
        self._subscribing: asyncio.Task[None] | None = None
        self._reader: asyncio.Task[None] | None = None
        self._mender: asyncio.Task[None] | None = None

    async def watch(self, name: str) -> Fate:
        """Called before the container is made."""
        await self._subscribed()
        while self._left_behind:
            self._on_stray(self._left_behind.pop())
        fate = self._fates[name] = Fate()
        return fate

    def forget(self, name: str, *, gone: bool) -> None:
        """One that is not known to be gone counts as a stray when the daemon is next reached."""
        if self._fates.pop(name, None) and not gone:
            self._left_behind.append(name)

    async def close(self) -> None:
        tasks = [task for task in (self._subscribing, self._reader, self._mender) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _subscribed(self) -> None:
        if self._reader is None or self._reader.done():
            # Shared, so that callers of a hung daemon fail together and not one after another.
            if self._subscribing is None or self._subscribing.done():
                self._subscribing = asyncio.ensure_future(self._subscribe())
            await asyncio.shield(self._subscribing)

    async def _subscribe(self) -> None:
        ours = {"label": [f"{LABEL}={self._owner}"]}
        if self._fates:
            # Those that still run have lost only their events, as to a proxy's idle timeout.
            for running in await self._api.get("/containers/json", {"filters": json.dumps(ours)}):
                for name in running["Names"]:
                    if fate := self._fates.get(name.lstrip("/")):
                        fate.unwatched = False
                        fate.settled.clear()
        # Docker answers just before it subscribes us; `since` replays what falls between. Podman
        # would read its whole journal for that.
        actions, query = ["create", "oom", "die", "destroy"], {"since": "1"}
        if self._api.podman:
            actions, query = ["create", "die", "died", "remove"], {}
        query["filters"] = json.dumps({**ours, "type": ["container"], "event": actions})
        response = await self._api.stream("GET", "/events", query)
        self._reader = asyncio.ensure_future(self._read(response))
        self._reader.add_done_callback(lambda _: response.link.close())

    async def _read(self, response: Response) -> None:
        partial = b""
        with suppress(OSError, ValueError, LookupError):
            async for piece in response.pieces():
                *lines, partial = (partial + piece).split(b"\n")
                for line in lines:
                    self._note(json.loads(line))
        for fate in self._fates.values():
            fate.unwatched = True
            fate.settled.set()
        if self._mender is None or self._mender.done():
            self._mender = asyncio.ensure_future(self._mend())

    async def _mend(self) -> None:
        while any(fate.unwatched for fate in self._fates.values()):
            await asyncio.sleep(_MEND_SECONDS)
            with suppress(BackendError):
                await self._subscribed()

    def _note(self, event: dict[str, Any]) -> None:
        action, attributes = event["Action"], event["Actor"]["Attributes"]
        fate = self._fates.get(attributes["name"])
        if fate is None:
            if action == "create":
                # A hung daemon woke up, and carried out a request that we had given up on.
                self._on_stray(attributes["name"])
        elif action == "oom":
            fate.oom = True
        elif action == "die" and "exitCode" in attributes:
            fate.exit_code = int(attributes["exitCode"])
        elif action in ("destroy", "remove"):
            fate.removed = True
            fate.settled.set()
