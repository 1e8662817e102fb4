"""A workspace that has no cap of its own: the owner's end of watcher.py."""

from __future__ import annotations

import asyncio
import functools
import importlib.resources
import json
from collections import deque
from typing import Any

from ...errors import BackendError
from ...kernel_image import guest
from ...kernel_image.guest.disk_usage import MARGIN
from ...limits import max_files
from ...spec import UID, Spec, VolumeMount
from ...tasks import log, resolve, settled
from ...text import one_line
from ..base import Sandbox, Volume
from .space import require_room

#: The arguments of Python. The owner sends no more until it has answered, so it may buffer.
ARGUMENTS = (
    *("-I", "-S", "-B", "-c"),
    "import json, sys; sources, task, arguments = json.loads(sys.stdin.buffer.readline())\n"
    "for source in sources: exec(source)\n"
    "globals()[task](**arguments)",
)
ANSWER_SECONDS = 120
HEARTBEAT_SECONDS = 5
_BREACHES = ("size", "files", "reserve", "host", "again")
# An engine that stops ends the sandbox too, and that is the better story.
_LAST_WORD_SECONDS = 2


@functools.cache
def _sources() -> list[str]:
    files = importlib.resources.files
    found = (files(guest) / "disk_usage.py", files(__package__) / "watcher.py")
    return [file.read_text("utf-8") for file in found]


def order(task: str, **arguments: object) -> bytes:
    return json.dumps([_sources(), task, arguments]).encode() + b"\n"


def watching(spec: Spec, *, remote: bool = False) -> dict[str, Any]:
    """The arguments of the watcher's `watch`."""
    return {
        "uid": UID,
        "size": spec.limits.workspace,
        "files": max_files(spec.limits),
        "reserve": spec.disk_reserve,
        "heartbeat": 12 * HEARTBEAT_SECONDS if remote else 0,
    }


class WatchedVolume(Volume):
    """Whoever makes one calls `begin`, which removes it if it fails."""

    def __init__(self, watcher: Sandbox, mount: VolumeMount) -> None:
        super().__init__(mount)
        self._watcher = watcher
        self._loop = asyncio.get_running_loop()
        self._answers: deque[asyncio.Future[str | None]] = deque()
        self._heartbeat: asyncio.TimerHandle | None = None
        self._reader = self._loop.create_task(self._read())

    async def begin(self, first: bytes, spec: Spec, where: object, *, remote: bool = False) -> None:
        try:
            if free := await self._ask(first):
                require_room(int(free), spec.disk_reserve + 2 * MARGIN, spec, where)
        except BaseException:
            await asyncio.shield(self.remove())
            raise
        if not free:
            self._reader.cancel()
            words = (await asyncio.shield(self._watcher.destroy())).stderr
            why = one_line(words.strip().rpartition("\n")[2]) or "it gave no answer"
            raise BackendError(
                f"The watcher of a workspace in {where} did not start: {why}. "
                "It needs Python 3.10+, and a disk that can be written."
            )
        if remote:
            self._keep_alive()

    async def can_hand_over(self) -> bool:
        return self.usable and await self._ask(b"?") is not None and self.usable

    async def prepare_handover(self) -> None:
        if self.breach.done():
            await super().prepare_handover()
            await self._ask(b"!")

    async def remove(self) -> None:
        self.usable = False
        if self._heartbeat:
            self._heartbeat.cancel()
        self._reader.cancel()
        await settled(self._reader, None)
        await self._watcher.destroy()

    def _send(self, request: bytes) -> asyncio.Future[str | None]:
        answer: asyncio.Future[str | None] = self._loop.create_future()
        if self.usable:
            self._answers.append(answer)
            self._watcher.write(request)
        else:
            answer.set_result(None)
        return answer

    async def _ask(self, request: bytes) -> str | None:
        if not await settled(answer := self._send(request), ANSWER_SECONDS):
            self._give_up()
        return answer.result()

    def _keep_alive(self) -> None:
        self._send(b"?")
        self._heartbeat = self._loop.call_later(HEARTBEAT_SECONDS, self._keep_alive)

    async def _read(self) -> None:
        partial = b""
        while data := await self._watcher.read():
            *lines, partial = (partial + data)[-4096:].split(b"\n")
            for line in lines:
                word, _, rest = line.decode(errors="replace").partition(" ")
                if word in _BREACHES:
                    log.warning("A workspace on disk has passed a limit (%s)", word)
                    self.usable &= word != "again"
                    resolve(self.breach, word)
                elif self._answers and (word == "ok" or rest.isdecimal()):
                    resolve(self._answers.popleft(), rest)
        self._give_up()

    def _give_up(self) -> None:
        """No sandbox may go on unwatched."""
        self.usable = False
        while self._answers:
            resolve(self._answers.popleft(), None)
        self._loop.call_later(_LAST_WORD_SECONDS, lambda: resolve(self.breach, "unwatched"))
