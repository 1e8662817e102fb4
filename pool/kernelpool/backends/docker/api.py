"""Calls to the Docker daemon, on the event loop, each of which ends."""

from __future__ import annotations

import asyncio
import json
import os
from collections.abc import Coroutine, Mapping
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from ...errors import BackendError
from ..link import Link
from .endpoint import DOCKER, PODMAN, Endpoint
from .http import Response

T = TypeVar("T")

# A loaded engine can take a minute to start a container, but still answers a ping. So a slow call
# is given up early only when a ping goes unanswered too.
QUIET_SECONDS = 3.0
PING_SECONDS = 10.0
CALL_SECONDS = 60.0

_OLDEST_VERSION = (1, 41)
_PING = "/_ping"


class EngineLost(BackendError):
    """The daemon did not answer, so the call may yet take effect."""


class EngineError(BackendError):
    """The daemon answered with an error."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(status, reason)  # so that it can be copied and pickled
        self.status = status
        self.reason = reason

    def __str__(self) -> str:
        return f"The engine refused: {self.reason}. Check its state (`docker info`) and its log."


class Api:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.podman = False  # known after `negotiate`
        self._prefix = ""
        self._pid = os.getpid()
        try:
            self._tls = endpoint.tls.context() if endpoint.tls else None
        except OSError as error:
            raise BackendError(endpoint.explain(error)) from error

    async def negotiate(self) -> None:
        """Agree on a version of the API. Called before any other call."""
        headers = (await self._ping()).headers
        version = headers.get("api-version", "")
        self.podman = "libpod-api-version" in headers
        self.endpoint = replace(self.endpoint, product=PODMAN if self.podman else DOCKER)
        try:
            recent = tuple(map(int, version.split("."))) >= _OLDEST_VERSION
        except ValueError:
            fault = ValueError("what answers there is not a Docker engine")
            raise BackendError(self.endpoint.explain(fault)) from None
        if not recent:
            raise BackendError(
                f"The engine's API is version {version}. Upgrade to Docker 20.10+ or Podman 4.3+."
            )
        self._prefix = f"/v{version}"

    async def call(
        self, method: str, path: str, query: Mapping[str, str] | None = None, body: object = None
    ) -> Response:
        """A whole answer, with its JSON in `data`."""
        return await self.while_alive(self._exchange(method, self._target(path, query), body))

    async def get(self, path: str, query: Mapping[str, str] | None = None) -> Any:
        return (await self.call("GET", path, query)).data

    async def podman_info(self) -> Any:
        return (await self.while_alive(self._exchange("GET", "/v4.0.0/libpod/info"))).data

    async def stream(
        self, method: str, path: str, query: Mapping[str, str], *, upgrade: bool = False
    ) -> Response:
        """The head of an answer that goes on. The caller closes its link."""
        target = self._target(path, query)
        return await self.while_alive(self._exchange(method, target, keep=True, upgrade=upgrade))

    async def while_alive(self, work: Coroutine[Any, Any, T], seconds: float = CALL_SECONDS) -> T:
        """Await `work`, unless the daemon stops answering or `seconds` pass."""
        task = asyncio.ensure_future(work)
        watchdog = asyncio.ensure_future(self._until_silent())
        try:
            await asyncio.wait(
                (task, watchdog), timeout=seconds, return_when=asyncio.FIRST_COMPLETED
            )
            if task.done():
                return task.result()
            if watchdog.done():
                raise watchdog.result()
            raise EngineLost(
                f"{self.endpoint.product} at {self.endpoint.url} is running, but a call to it "
                f"did not end in {seconds:g} s. Check its load, its log and the runtime."
            )
        finally:
            _abandon(task)
            _abandon(watchdog)

    async def _until_silent(self) -> BackendError:
        while True:
            await asyncio.sleep(QUIET_SECONDS)
            try:
                await self._ping()
            except BackendError as error:
                return error

    async def _ping(self) -> Response:
        task = asyncio.ensure_future(self._exchange("GET", _PING))
        try:
            # In slices, so that time in which our own loop was blocked is not held against it.
            for _ in range(10):
                await asyncio.wait((task,), timeout=PING_SECONDS / 10)
                if task.done():
                    return task.result()
            raise self._lost(TimeoutError())
        finally:
            _abandon(task)

    def _target(self, path: str, query: Mapping[str, str] | None) -> str:
        return self._prefix + quote(path, safe="/:@") + (f"?{urlencode(query)}" if query else "")

    async def _exchange(
        self,
        method: str,
        target: str,
        body: object = None,
        *,
        keep: bool = False,
        upgrade: bool = False,
    ) -> Response:
        headers = {"Host": self.endpoint.authority, "Content-Type": "application/json"}
        headers |= {"Connection": "Upgrade", "Upgrade": "tcp"} if upgrade else {}
        payload = b"" if body is None else json.dumps(body).encode()
        link = None
        try:
            link = await self._connect()
            response = Response(link)
            await response.send(method, target, headers, payload)
            if keep and response.status in (101, 200):
                link = None
                return response
            await response.read_body()
            if response.body and response.status < 300 and target != _PING:
                response.data = json.loads(response.body)
        except (OSError, ValueError) as error:
            raise self._lost(error) from error
        finally:
            if link is not None:
                link.close()
        if response.status >= 300:
            raise EngineError(response.status, _reason(response))
        return response

    async def _connect(self) -> Link:
        if os.getpid() != self._pid:
            # A forked child that unwinds its stack must not remove its parent's sandboxes.
            raise BackendError("This pool belongs to the parent process. Open a new one here.")
        if self.endpoint.path:
            return await Link.to_path(self.endpoint.path)
        return await Link.to_host(self.endpoint.host, self.endpoint.port, self._tls)

    def _lost(self, error: BaseException) -> EngineLost:
        return EngineLost(self.endpoint.explain(error))


def _abandon(task: asyncio.Future[Any]) -> None:
    task.cancel()
    # Fetching the error keeps asyncio from logging it as forgotten.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())


def _reason(response: Response) -> str:
    try:
        text = str(json.loads(response.body)["message"])
    except (ValueError, LookupError, TypeError):
        text = response.body.decode(errors="replace")
    return " ".join(text.split())[:800].rstrip(".") or f"status {response.status}"
