"""The API server, within one namespace. aiohttp's errors end here."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import aiohttp

from ...errors import BackendError
from ...tasks import within
from ...text import one_line
from .credentials import Credentials, load_credentials

T = TypeVar("T")
Json = dict[str, Any]

CALL_SECONDS = 20
# Short, as only its missing end shows that a watch has gone silent.
WATCH_SECONDS = 30
# A stream that is silent this long is pinged, and has half as long again to answer.
PING_SECONDS = 16

# Later versions end at the API server. This one goes on to the node, and so do its pings.
_EXEC_PROTOCOL = "v4.channel.k8s.io"
_ATTEMPTS = 4


class Unreachable(BackendError):
    """The API server gave no answer."""


class ClusterError(BackendError):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def _refusal(status: int, reason: str) -> ClusterError:
    if "quota" in reason:
        fix = "Raise the namespace's ResourceQuota, or lower max_sessions, warm or the limits."
    elif "RuntimeClass" in reason:
        fix = "`runtime` must be one of `kubectl get runtimeclass`."
    elif status == 401:
        fix = "Log in to the cluster again."
    elif reason.startswith("namespaces "):
        fix = "Check `namespace`, or apply deploy/kubernetes/sandboxes.yaml."
    elif status == 403 and " cannot " in reason:
        fix = "Check `namespace`, and bind the Role of deploy/kubernetes/sandboxes.yaml."
    else:
        fix = "Check the pool's settings, and the namespace's events."
    return ClusterError(f"The cluster refused: {one_line(reason, 500).rstrip('.')}. {fix}", status)


class Api:
    def __init__(self, credentials: Credentials, namespace: str | None) -> None:
        self.server = credentials.server
        self.namespace = namespace or credentials.namespace
        self.pods = f"/api/v1/namespaces/{self.namespace}/pods"
        self.claims = f"/api/v1/namespaces/{self.namespace}/persistentvolumeclaims"
        self.jobs = f"/apis/batch/v1/namespaces/{self.namespace}/jobs"
        self._credentials = credentials
        self._reloading = asyncio.Lock()
        # Each sandbox holds a connection, so their number must not be capped.
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
        )

    async def close(self) -> None:
        await self._http.close()

    async def call(
        self, method: str, path: str, query: Mapping[str, str] | None = None, body: object = None
    ) -> Json:
        async def exchange() -> Json:
            async with await self._request(method, path, query, body) as response:
                answer = json.loads(await response.read())
            if not isinstance(answer, dict):
                raise ValueError
            return answer

        with self._translated():
            return await within(exchange(), CALL_SECONDS)

    async def delete(self, collection: str, name: str) -> bool:
        """False if there was none."""
        try:
            await self.call("DELETE", f"{collection}/{name}", {"propagationPolicy": "Background"})
        except ClusterError as refusal:
            if refusal.status != 404:
                raise
            return False
        return True

    async def watch(self, path: str, query: Mapping[str, str]) -> AsyncGenerator[Json, None]:
        query = {**query, "watch": "1", "timeoutSeconds": str(WATCH_SECONDS)}
        with self._translated():
            opening = self._request("GET", path, query)
            async with await within(opening, CALL_SECONDS) as response:
                unread = b""
                read, seconds = response.content.readany, WATCH_SECONDS + CALL_SECONDS
                while data := await within(read(), seconds):
                    *lines, unread = (unread + data).split(b"\n")
                    for line in lines:
                        yield json.loads(line)

    async def execute(self, pod: str, command: Sequence[str]) -> aiohttp.ClientWebSocketResponse:
        query = [(stream, "1") for stream in ("stdin", "stdout", "stderr")]
        query += [("container", "sandbox"), *(("command", word) for word in command)]

        async def connect(credentials: Credentials) -> aiohttp.ClientWebSocketResponse:
            try:
                socket: aiohttp.ClientWebSocketResponse = await self._http.ws_connect(
                    f"{self.server}{self.pods}/{pod}/exec",
                    params=query,
                    protocols=[_EXEC_PROTOCOL],
                    heartbeat=PING_SECONDS,
                    timeout=aiohttp.ClientWSTimeout(ws_close=1),
                    headers=credentials.headers,
                    **credentials.transport,
                )
            except aiohttp.WSServerHandshakeError as error:
                why = "this user cannot get and create pods/exec"
                if error.status != 403:
                    why = f"exec into the pod {pod} gave status {error.status}"
                raise _refusal(error.status, why) from None
            return socket

        with self._translated():
            return await within(self._with_retries(connect), CALL_SECONDS)

    async def _request(
        self, method: str, path: str, query: Mapping[str, str] | None, body: object = None
    ) -> aiohttp.ClientResponse:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"

        async def send(credentials: Credentials) -> aiohttp.ClientResponse:
            response = await self._http.request(
                method,
                self.server + path,
                params=query,
                data=None if body is None else json.dumps(body).encode(),
                headers={"Content-Type": kind, **credentials.headers},
                allow_redirects=False,
                **credentials.transport,
            )
            if response.status < 300:
                return response
            async with response:
                text = await response.text(errors="replace")
            try:
                reason = str(json.loads(text)["message"])
            except (ValueError, LookupError, TypeError):
                reason = f"{self.server} gave status {response.status}"
            raise _refusal(response.status, reason)

        return await self._with_retries(send)

    async def _with_retries(self, send: Callable[[Credentials], Awaitable[T]]) -> T:
        """Send again what was not carried out: for an expired token, or by a busy server."""
        reloaded = False
        for attempt in range(1, _ATTEMPTS):
            used = self._credentials
            try:
                return await send(used)
            except ClusterError as refusal:
                if refusal.status == 401 and not reloaded:
                    reloaded = True
                    await self._reload(used)
                # Pods that are made at once race for their quota, and the loser gets a conflict.
                elif refusal.status in (409, 429):
                    await asyncio.sleep(attempt / 2)
                else:
                    raise
        return await send(self._credentials)

    async def _reload(self, stale: Credentials) -> None:
        async with self._reloading:
            if self._credentials is stale:
                fresh = await load_credentials()
                # After a change of context, the token is another cluster's.
                if fresh.server == self.server:
                    self._credentials = fresh

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError, ValueError) as error:
            why = one_line(str(getattr(error, "os_error", error))) or "no answer in time"
            if isinstance(error, ValueError) and not isinstance(error, aiohttp.ClientError):
                why = "its answer is not that of Kubernetes"
            raise Unreachable(
                f"Cannot reach the cluster's API server at {self.server} ({why}). "
                "Check that `kubectl get pods` works."
            ) from None
