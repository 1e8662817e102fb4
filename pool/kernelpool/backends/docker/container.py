"""One container, from its creation to its removal, and the stream to it."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ...errors import BackendError
from ...tasks import within
from ..base import Ending
from ..link import Link
from ..policy import FULL_SHARES
from .api import Api, EngineError, EngineLost
from .demux import Demultiplexer
from .events import Events, ExitState

log = logging.getLogger("kernelpool")

_ATTACH = {"stream": "1", "stdin": "1", "stdout": "1", "stderr": "1"}
# Even with no terminal, Podman would take two bytes of a file for the keys that detach.
_PODMAN_ATTACH = {**_ATTACH, "detachKeys": ""}
_RETRY_SECONDS = 0.25
_LAST_EVENT_SECONDS = 2.0


class Container:
    """A Sandbox. The backend calls `create` and `start`, and `destroy` if either fails."""

    def __init__(self, api: Api, events: Events) -> None:
        self._api = api
        self._events = events
        # Chosen here, so that it can be removed even if the answer to `create` never comes.
        self._name = f"kernelpool-{secrets.token_hex(8)}"
        self._id = ""
        self._state = ExitState()
        self._link: Link | None = None
        self._demultiplexer = Demultiplexer()
        self._early = b""
        self._low_priority = False
        self._ended = False

    @property
    def id(self) -> str:
        return self._id

    async def create(self, config: Mapping[str, Any]) -> list[str]:
        """Returns the daemon's warnings."""
        self._state = await self._events.watch(self._name)
        self._low_priority = config["HostConfig"].get("CpuShares", FULL_SHARES) < FULL_SHARES
        response = await self._api.call("POST", "/containers/create", {"name": self._name}, config)
        self._id = response.data["Id"]
        return list(response.data.get("Warnings") or ())

    async def inspect(self) -> Any:
        return await self._api.get(f"/containers/{self._id}/json")

    async def start(self) -> None:
        path = f"/containers/{self._id}"
        # Attached first: no output is lost, and it never runs without a stream that can end it.
        query = _PODMAN_ATTACH if self._api.podman else _ATTACH
        attached = await self._api.stream("POST", f"{path}/attach", query, upgrade=True)
        self._link = attached.link
        self._early = self._demultiplexer.feed(attached.unread)
        await self._api.call("POST", f"{path}/start")

    async def read(self) -> bytes:
        stdout, self._early = self._early, b""
        while not stdout and self._link is not None and not self._ended:
            try:
                data = await self._link.read()
            except OSError:
                data = b""
            self._ended = not data
            stdout = self._demultiplexer.feed(data)
        return stdout

    def write(self, data: bytes) -> None:
        if self._link is not None:
            self._link.write(data)

    async def promote(self) -> None:
        if not self._low_priority:
            return
        try:
            path = f"/containers/{self._id}/update"
            await self._api.call("POST", path, body={"CpuShares": FULL_SHARES})
        except EngineError as refusal:
            # It works as well at a low share. If it has died, its stream says so.
            log.info("Sandbox %.12s keeps a low share of CPU time: %s", self._id, refusal.reason)

    async def destroy(self) -> Ending:
        # Closed first: an unread stream can block the kill, and a daemon that is hung now will
        # see the end of input when it wakes.
        if self._link is not None:
            self._link.close()
        gone = lost = False
        try:
            await self._api.while_alive(self._remove())
            gone = True
        except BackendError as error:
            lost = isinstance(error, EngineLost)
            log.info("Sandbox %.12s is not known to be removed: %s", self._id, error)
        finally:
            self._events.forget(self._name, gone=gone)
        state = self._state
        return Ending(
            exit_code=state.exit_code,
            oom=state.oom,
            stderr=self._demultiplexer.stderr.decode(errors="replace"),
            engine_lost=lost or (self._ended and state.unwatched and not state.oom),
        )

    async def _remove(self) -> None:
        state = self._state
        # Asked even if it is known to be gone: a daemon that is shutting down removes its
        # containers too, and only its silence tells that from a removal by someone else.
        while True:
            existed = state.created
            try:
                await remove(self._api, self._id or self._name, force=True)
            except EngineError as refusal:
                # Most often a conflict: it has exited, and the daemon is removing it already.
                log.debug("Sandbox %.12s is not removed yet: %s", self._id, refusal.reason)
                if state.settled.is_set():
                    await asyncio.sleep(_RETRY_SECONDS)
                await _wait(state.settled, _RETRY_SECONDS)
                if state.removed:
                    return
            else:
                if self._id:
                    await _wait(state.settled, _LAST_EVENT_SECONDS)
                # A daemon that wakes from a hang may see to the removal before the creation.
                if self._id or state.created == existed:
                    return


async def remove(api: Api, container: str, *, force: bool) -> bool:
    """Remove a container and its anonymous volumes. False if there was none."""
    try:
        await api.call("DELETE", f"/containers/{container}", {"v": "1", "force": str(int(force))})
    except EngineError as refusal:
        if refusal.status == 404:
            return False
        raise
    return True


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(asyncio.TimeoutError):
        await within(event.wait(), seconds)
