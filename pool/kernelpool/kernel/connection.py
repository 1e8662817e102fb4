"""The host's end of one sandbox's stream."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable
from typing import Any

from ..backends.base import Ending, Sandbox, Volume
from ..kernel_image.guest import frames
from ..kernel_image.guest.frames import Frame, FrameError
from ..limits import MIB, Limits
from ..tasks import log, resolve, settled
from ..text import one_line
from .channel import OUTPUT, Channel, Death
from .children import Child
from .exchange import Exchange, Message, max_body
from .tunnels import Tunnels

HEARTBEAT_SECONDS = 5
STOP_SECONDS = 2.0
MAX_UNREAD = 32 * MIB  # four times what all tunnels' windows hold


class Kernel(Channel):
    """Any fault of the sandbox ends as a Death; nothing that it sends can raise from here."""

    def __init__(self, sandbox: Sandbox, limits: Limits) -> None:
        super().__init__(limits, refusals={})
        self.id = sandbox.id
        self.volume: Volume | None = None  # it goes with the sandbox, unless it is taken from here
        self.answers = True  # the supervisor does, which may outlive the kernel
        self.on_death: Callable[[Kernel], object] | None = None
        self.tunnels = Tunnels(self._to_tunnel)
        self.children: dict[int, Child] = {}
        self._sandbox = sandbox
        self._unproven = self._since_secret = 0  # bytes sent to tunnels
        self._from_children = frames.Decoder(max_body(limits))  # their frames never interleave
        self._listener: Callable[[Message], None] | None = None
        self._between: Exchange | None = None  # a batch of output that belongs to no request
        self._calls: dict[int, asyncio.Future[Frame | None]] = {}
        self._heartbeat: asyncio.TimerHandle | None = None
        self._destruction: asyncio.Task[Ending] | None = None
        self._reader = self._loop.create_task(self._read())

    def _write(self, frame: bytes) -> None:
        self._sandbox.write(frame)

    def to_child(self, id: int, frame: bytes) -> None:
        self._write(frames.encode(frames.CHILD, id, body=frame))

    def listen(self, listener: Callable[[Message], None]) -> None:
        """Have output that comes between cells at once, and not with the next result."""
        self._listener = listener
        self.call("listen")

    def call(self, op: str, body: bytes = b"", **arguments: Any) -> asyncio.Future[Frame | None]:
        """Ask the supervisor. The answer is None if the sandbox has ended."""
        answer: asyncio.Future[Frame | None] = self._loop.create_future()
        if self.answers:
            id = self.next_id()
            self._calls[id] = answer
            self._sandbox.write(frames.encode(frames.CALL, id, {"op": op} | arguments, body))
        else:
            answer.set_result(None)
        return answer

    def _to_tunnel(self, frame: bytes) -> None:
        """A guest that forged its ACKs and read nothing would have these queue without end. So now
        and then it must repeat a secret that comes after them."""
        if not self.answers:
            return
        self._sandbox.write(frame)
        self._unproven += (size := len(frame) + 256)
        self._since_secret += size
        if self._unproven > MAX_UNREAD:
            self.condemn(Death("protocol", detail="it asked for more than it read"))
        elif self._since_secret >= MIB:
            secret, covered, self._since_secret = secrets.token_bytes(8), self._since_secret, 0

            def check(answer: asyncio.Future[Frame | None]) -> None:
                if (echo := answer.result()) and echo.body == secret:
                    self._unproven -= covered

            self.call("echo", secret).add_done_callback(check)

    def keep_alive(self) -> None:
        self._sandbox.write(frames.encode(frames.PING))
        self._heartbeat = self._loop.call_later(HEARTBEAT_SECONDS, self.keep_alive)

    async def stop(self) -> Death:
        """Kill every process but the supervisor, which can then still hand over the files."""
        if self.alive:
            self.alive = False
            self._sandbox.write(frames.encode(frames.STOP))
        if not await settled(self.died, STOP_SECONDS):
            self.condemn(Death("unresponsive"))
        return self.died.result()

    def condemn(self, death: Death) -> None:
        """Believe nothing more that this sandbox says, and destroy it."""
        self._hang_up()
        self._record(death)

    async def destroy(self) -> None:
        self.on_death = None
        self.condemn(Death("closed"))
        await asyncio.wait([self._hang_up(), self._reader])
        volume, self.volume = self.volume, None
        if volume:
            await asyncio.shield(volume.remove())

    def _hang_up(self) -> asyncio.Task[Ending]:
        self.alive = self.answers = False
        if self._heartbeat:
            self._heartbeat.cancel()
        while self._calls:
            resolve(self._calls.popitem()[1], None)
        if not self._destruction:
            self._destruction = self._loop.create_task(self._sandbox.destroy())
        return self._destruction

    def _on_death(self) -> None:
        self.tunnels.close()
        for child in list(self.children.values()):
            child.end_with_sandbox()
        super()._on_death()
        if self.on_death:
            self.on_death(self)

    async def _read(self) -> None:
        decoder = frames.Decoder(max_body(self.limits))
        try:
            while (data := await self._sandbox.read()) and self.answers:
                for frame in decoder.feed(data):
                    self.handle(frame)
                if len(data) > 4096:
                    await asyncio.sleep(0)  # a flood must not starve the other sessions
        except FrameError as error:
            self.condemn(Death("protocol", detail=f"it sent {error}"))
        except Exception:
            log.exception("failed to handle a frame from sandbox %s", self.id)
            self.condemn(Death("protocol", detail="it sent something that could not be read"))
        else:
            self._record(_death_of(await asyncio.shield(self._hang_up())))

    def handle(self, frame: Frame) -> None:
        if frame.kind == frames.RETURN and frame.id in self._calls:
            resolve(self._calls.pop(frame.id), frame)
        elif frame.kind in frames.TUNNEL_KINDS:
            self.tunnels.feed(frame)
        elif frame.kind == frames.CHILD:
            for inner in self._from_children.feed(frame.body):
                if frame.id not in self.children:
                    raise FrameError("a frame from a process that nobody started")
                self.children[frame.id].handle(inner)
        elif self._listener and frame.kind == frames.DONE and frame.id == 0:
            self._between = None
        elif self._listener and frame.kind in OUTPUT and (self._quiet or not self._request):
            self._between = self._between or Exchange(self.limits, on_message=self._listener)
            self._between.feed(frame)
        else:
            super().handle(frame)


def _death_of(ending: Ending) -> Death:
    if ending.oom:
        return Death("oom")
    if ending.reason:
        return Death("evicted", ending.exit_code, one_line(ending.reason))
    last_words = one_line(ending.stderr.strip().rpartition("\n")[2])
    return Death("engine" if ending.engine_lost else "vanished", ending.exit_code, last_words)
