"""One pod, from its creation to its deletion."""

from __future__ import annotations

import asyncio
import json
import secrets
from contextlib import suppress
from dataclasses import replace

from ...errors import BackendError
from ...tasks import log, within
from ...text import one_line
from ..base import Ending
from . import bootstrap
from .api import Api, ClusterError, Json
from .status import NODE_LOST, Status
from .stream import Stream
from .watch import Watch

# Long enough for an autoscaler to see the pod, which the pool then makes anew.
UNSCHEDULABLE_SECONDS = 20
PULL_SECONDS = 300
ANSWER_SECONDS = 60
_LAST_STATUS_SECONDS = 10
_LONGEST_ANSWER = 64 * 1024


class Pod:
    """A Sandbox. Whoever calls `start` calls `destroy` too, however it went."""

    def __init__(self, api: Api, watch: Watch, undeleted: set[str]) -> None:
        # Chosen here, so that it can be deleted even if the answer to its creation never comes.
        self.id = f"kernelpool-{secrets.token_hex(8)}"
        self.status = watch.pods[self.id] = Status()
        self._api = api
        self._watch = watch
        self._undeleted = undeleted  # the backend deletes these when it can
        self._image = ""
        self._creation: asyncio.Task[Json] | None = None
        self._stream: Stream | None = None
        self._guard: asyncio.Task[None] | None = None
        self._unread = b""

    async def start(self, metadata: Json, spec: Json, order: bytes) -> None:
        self._image = spec["containers"][0]["image"]
        metadata = metadata | {"name": self.id}
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        # The server finishes a request even when its sender hangs up, so none is cut short.
        self._creation = asyncio.ensure_future(self._api.call("POST", self._api.pods, body=pod))
        await asyncio.shield(self._creation)
        self.status.known = True
        await self._wait_until_running()
        try:
            self._stream = Stream(await self._api.execute(self.id, bootstrap.SENDER))
        except ClusterError as refusal:
            # A container that exits at once may be seen running first.
            if refusal.status not in (401, 403) and await self._last_status():
                raise BackendError(self.status.start_error(self._image)) from None
            raise
        self._guard = asyncio.ensure_future(self._hang_up_if_disrupted(self._stream))
        self.write(order)

    async def _wait_until_running(self) -> None:
        status = self.status

        def decided() -> object:
            return status.running or status.start_error(self._image) or self._watch.failure

        await status.until(lambda: decided() or status.unschedulable, PULL_SECONDS)
        if not decided() and status.unschedulable:
            await status.until(lambda: decided() or not status.unschedulable, UNSCHEDULABLE_SECONDS)
            if status.unschedulable:
                raise BackendError(
                    f"No node can take a sandbox ({status.unschedulable}). "
                    "Check node_selector and the limits, or add nodes."
                )
            await status.until(decided, PULL_SECONDS)
        if start_error := status.start_error(self._image):
            raise BackendError(start_error)
        if not status.running:
            raise BackendError(
                str(self._watch.failure or "")
                or f"A pod did not start within {PULL_SECONDS} s. "
                f"See `kubectl events -n {self._api.namespace} --for pod/{self.id}`."
            )

    async def _hang_up_if_disrupted(self, stream: Stream) -> None:
        # A node that is gone closes no connection.
        await self.status.until(lambda: self.status.disruption, None)
        await stream.close()

    async def answer(self) -> Json:
        """The next line of JSON that a task of inside.py has written."""
        with suppress(asyncio.TimeoutError, ValueError, RecursionError):
            answer = json.loads(await within(self._line(), ANSWER_SECONDS))
            if isinstance(answer, dict):
                return answer
        ending = await self._ending()
        if ending.reason:
            raise BackendError(f"A sandbox ended while it started: {ending.reason}. Try again.")
        words = "it ran out of memory" if ending.oom else ending.stderr.strip().rpartition("\n")[2]
        raise BackendError(
            f"The image {self._image} cannot run a sandbox: {one_line(words) or 'it is silent'}. "
            "It needs Python 3.10+ as `python`."
        )

    async def _line(self) -> bytes:
        data = b""
        while b"\n" not in data and len(data) < _LONGEST_ANSWER and (more := await self.read()):
            data += more
        line, _, self._unread = data.partition(b"\n")
        return line

    async def read(self) -> bytes:
        data, self._unread = self._unread, b""
        return data or (await self._stream.read() if self._stream else b"")

    def write(self, data: bytes) -> None:
        if self._stream:
            self._stream.write(data)

    async def promote(self) -> None:
        """A pod's share of CPU time is its request, from the start."""

    async def destroy(self) -> Ending:
        ending = await self._ending()
        if self._guard:
            self._guard.cancel()
        if self._stream:
            await self._stream.close()
        self._watch.pods.pop(self.id, None)
        if self._creation:
            await asyncio.wait([self._creation])
            error = self._creation.exception()
            if not (isinstance(error, ClusterError) and error.status < 409):
                await self._delete()
        return ending

    async def _ending(self) -> Ending:
        if not self._stream or not self._stream.ended:
            return Ending()
        stderr = self._stream.stderr.decode(errors="replace")
        if self._stream.went_silent and not self.status.over:
            try:
                await self._ask_the_server()
            except BackendError:
                return Ending(engine_lost=True, reason="the cluster's API server stopped answering")
            return Ending(reason=NODE_LOST)
        await self._last_status()
        lost = not self.status.over and self._watch.failure is not None
        return replace(self.status.ending(stderr), engine_lost=lost)

    async def _ask_the_server(self) -> None:
        await self._api.call("GET", self._api.pods, {"fieldSelector": f"metadata.name={self.id}"})

    async def _last_status(self) -> bool:
        """Whether the cluster knows that it has ended. The kubelet takes a second or two."""
        status = self.status
        await status.until(lambda: status.over or self._watch.failure, _LAST_STATUS_SECONDS)
        return status.over

    async def _delete(self) -> None:
        try:
            await self._api.delete(self._api.pods, self.id)
        except BackendError as error:
            log.info("The pod %s is not deleted yet: %s", self.id, error)
            self._undeleted.add(self.id)
