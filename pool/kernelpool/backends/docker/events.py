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

_RECONNECT_SECONDS = 1.0


@dataclass
class ExitState:
    exit_code: int | None = None
    oom: bool = False
    created: bool = False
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
        self._states: dict[str, ExitState] = {}
        self._left_behind: list[str] = []
        self._subscribing: asyncio.Task[None] | None = None
        self._reader: asyncio.Task[None] | None = None
        self._reconnecting: asyncio.Task[None] | None = None

    async def watch(self, name: str) -> ExitState:
        """Called before the container is made."""
        await self._subscribed()
        while self._left_behind:
            self._on_stray(self._left_behind.pop())
        state = self._states[name] = ExitState()
        return state

    def forget(self, name: str, *, gone: bool) -> None:
        """One that is not known to be gone counts as a stray when the daemon is next reached."""
        if self._states.pop(name, None) and not gone:
            self._left_behind.append(name)

    async def close(self) -> None:
        tasks = [task for task in (self._subscribing, self._reader, self._reconnecting) if task]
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
        if self._states:
            # Those that still run have lost only their events, as to a proxy's idle timeout.
            for running in await self._api.get("/containers/json", {"filters": json.dumps(ours)}):
                for name in running["Names"]:
                    if state := self._states.get(name.lstrip("/")):
                        state.unwatched = False
                        state.settled.clear()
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
        for state in self._states.values():
            state.unwatched = True
            state.settled.set()
        if self._reconnecting is None or self._reconnecting.done():
            self._reconnecting = asyncio.ensure_future(self._reconnect())

    async def _reconnect(self) -> None:
        while any(state.unwatched for state in self._states.values()):
            await asyncio.sleep(_RECONNECT_SECONDS)
            with suppress(BackendError):
                await self._subscribed()

    def _note(self, event: dict[str, Any]) -> None:
        action, attributes = event["Action"], event["Actor"]["Attributes"]
        state = self._states.get(attributes["name"])
        if state is None:
            if action == "create":
                # A hung daemon woke up, and carried out a request that we had given up on.
                self._on_stray(attributes["name"])
        elif action == "create":
            state.created = True
        elif action == "oom":
            state.oom = True
        elif action == "die" and "exitCode" in attributes:
            state.exit_code = int(attributes["exitCode"])
        elif action in ("destroy", "remove"):
            state.removed = True
            state.settled.set()
