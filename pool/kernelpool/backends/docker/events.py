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

from ...spec import LABEL
from .api import Api
from .http import Response


@dataclass
class Fate:
    exit_code: int | None = None
    oom: bool = False
    removed: bool = False
    # Set once there is no more to learn: it was removed, or the stream of events broke.
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    unwatched: bool = False  # the stream broke first, as when the daemon stops


class Events:
    """One subscription for all the containers that carry `owner` in their label."""

    def __init__(self, api: Api, owner: str, on_stray: Callable[[str], None]) -> None:
        self._api = api
        self._owner = owner
        self._on_stray = on_stray
        self._fates: dict[str, Fate] = {}
        self._subscribing: asyncio.Task[None] | None = None
        self._reader: asyncio.Task[None] | None = None

    async def watch(self, name: str) -> Fate:
        """Called before the container is made. Subscribes again if the stream had broken."""
        if self._reader is None or self._reader.done():
            # Shared, so that callers of a hung daemon fail together and not one after another.
            if self._subscribing is None or self._subscribing.done():
                self._subscribing = asyncio.ensure_future(self._subscribe())
            await asyncio.shield(self._subscribing)
        fate = self._fates[name] = Fate()
        return fate

    def forget(self, name: str) -> None:
        self._fates.pop(name, None)

    async def close(self) -> None:
        tasks = [task for task in (self._subscribing, self._reader) if task is not None]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _subscribe(self) -> None:
        filters = {
            "type": ["container"],
            "label": [f"{LABEL}={self._owner}"],
            "event": ["create", "oom", "die", "destroy"],
        }
        # The daemon answers just before it subscribes us; `since` replays what falls between.
        query = {"filters": json.dumps(filters), "since": "1"}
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
            fate.unwatched = not fate.removed
            fate.settled.set()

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
        elif action == "destroy":
            fate.removed = True
            fate.settled.set()
