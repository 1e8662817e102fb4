"""The host's end of one sandbox's stream."""

from __future__ import annotations

import asyncio
import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ..backends.base import Ending, Sandbox, Volume
from ..errors import LimitExceeded
from ..kernel_image.guest import frames
from ..kernel_image.guest.frames import Frame, FrameError
from ..limits import MIB, Limits, format_size
from ..tasks import log, resolve, settled
from ..text import encodable, one_line
from .exchange import Exchange, Message, max_body
from .tunnels import Tunnels

HEARTBEAT_SECONDS = 5
STOP_SECONDS = 2.0
MAX_UNREAD = 32 * MIB  # four times what all tunnels' windows hold

Cause = Literal[
    # Told by the supervisor, which still answers:
    "oom",
    "host_oom",
    "exit",  # the kernel's process ended
    "link",  # it closed or garbled its socket to the supervisor
    "disk",  # it went on writing past the cap; the host can find this too
    "stopped",  # as the host asked
    # Found by the host:
    "vanished",  # the whole sandbox ended
    "engine",  # the engine went away
    "evicted",  # the engine ended it, and says why
    "protocol",
    "unresponsive",
    "closed",
]
_TOLD = ("oom", "host_oom", "exit", "link", "disk", "stopped")
_OUTPUT = (frames.STDOUT, frames.STDERR, frames.MESSAGE)
_to_json = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(frozen=True)
class Death:
    cause: Cause
    status: int | None = None  # an exit code, or a signal's number with a minus sign
    detail: str = ""
    idle: bool = False  # no request had reached the kernel
    in_files: int = 0  # the bytes of memory that files held
    thrashing: bool = False


class Kernel:
    """Any fault of the sandbox ends as a Death; nothing that it sends can raise from here."""

    def __init__(self, sandbox: Sandbox, limits: Limits) -> None:
        self.id = sandbox.id
        self.limits = limits
        self.volume: Volume | None = None  # it goes with the sandbox, unless it is taken from here
        self.alive = True  # False comes first; `died` follows once the cause is known
        self.answers = True  # the supervisor does, which may outlive the kernel
        self.on_death: Callable[[Kernel], object] | None = None
        self._loop = asyncio.get_running_loop()
        self.died: asyncio.Future[Death] = self._loop.create_future()
        self.tunnels = Tunnels(self._to_tunnel)
        self.refusals: dict[str, None] = {}  # the proxy's, for the next result
        self._sandbox = sandbox
        self._last_id = 0
        self._unproven = self._since_secret = 0  # bytes sent to tunnels
        self._request: tuple[int, Exchange, Callable[[], None]] | None = None
        self._quiet = False
        self._listener: Callable[[Message], None] | None = None
        self._between: Exchange | None = None  # a batch of output that belongs to no request
        self._calls: dict[int, asyncio.Future[Frame | None]] = {}
        self._heartbeat: asyncio.TimerHandle | None = None
        self._destruction: asyncio.Task[Ending] | None = None
        self._reader = self._loop.create_task(self._read())

    def send(
        self, message: Message, exchange: Exchange, on_end: Callable[[], None], **flags: Any
    ) -> None:
        """Start a request, one at a time. `on_end` is called at its reply or the kernel's death."""
        meta = {"type": message.type} | flags
        if message.metadata:
            meta["metadata"] = message.metadata
        if message.buffers:
            meta["buffers"] = [len(buffer) for buffer in message.buffers]
        body = b"".join([_dump(message.content), *message.buffers])
        id = self.next_id()
        frame = frames.encode(frames.REQUEST, id, meta, body)
        if len(body) > max_body(self.limits) or len(frame) - len(body) > frames.MAX_META:
            raise LimitExceeded(f"A message of {format_size(len(frame))} is too large to send.")
        if self.died.done():
            on_end()
            return
        self._request, self._quiet = (id, exchange, on_end), "quiet" in flags
        self._sandbox.write(frame)

    async def ask(self, message: Message, seconds: float) -> Exchange:
        """For a kernel that is in no lease. If there is no reply, it is fit only to destroy."""
        exchange = Exchange(self.limits)
        ended: asyncio.Future[None] = self._loop.create_future()
        self.send(message, exchange, lambda: resolve(ended, None))
        await settled(ended, seconds)
        return exchange

    def listen(self, listener: Callable[[Message], None]) -> None:
        """Have output that comes between cells at once, and not with the next result."""
        self._listener = listener
        self.call("listen")

    def send_input(self, text: str) -> None:
        body = text[: frames.CHUNK].encode(errors="replace")
        self._sandbox.write(frames.encode(frames.INPUT, body=body))

    def interrupt(self) -> None:
        if self._request:
            self._sandbox.write(frames.encode(frames.INTERRUPT, self._request[0]))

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

    def next_id(self) -> int:
        self._last_id = self._last_id % (2**32 - 1) + 1
        return self._last_id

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

    def _record(self, death: Death) -> None:
        self.alive = False
        if not self.died.done():
            self.died.set_result(death)
            self.tunnels.close()
            self._end_request()
            if self.on_death:
                self.on_death(self)

    def _end_request(self) -> None:
        request, self._request = self._request, None
        if request:
            request[2]()

    async def _read(self) -> None:
        decoder = frames.Decoder(max_body(self.limits))
        try:
            while (data := await self._sandbox.read()) and self.answers:
                for frame in decoder.feed(data):
                    self._handle(frame)
                if len(data) > 4096:
                    await asyncio.sleep(0)  # a flood must not starve the other sessions
        except FrameError as error:
            self.condemn(Death("protocol", detail=f"it sent {error}"))
        except Exception:
            log.exception("failed to handle a frame from sandbox %s", self.id)
            self.condemn(Death("protocol", detail="it sent something that could not be read"))
        else:
            self._record(_death_of(await asyncio.shield(self._hang_up())))

    def _handle(self, frame: Frame) -> None:
        if frame.kind == frames.RETURN and frame.id in self._calls:
            resolve(self._calls.pop(frame.id), frame)
        elif frame.kind in frames.TUNNEL_KINDS:
            self.tunnels.feed(frame)
        elif frame.kind == frames.DIED and not self.died.done():
            self._died(frame)
        elif self._listener and frame.kind == frames.DONE and frame.id == 0:
            self._between = None
        elif self._listener and frame.kind in _OUTPUT and (self._quiet or not self._request):
            self._between = self._between or Exchange(self.limits, on_message=self._listener)
            self._between.feed(frame)
        elif self._request and frame.kind in (*_OUTPUT, frames.CHANGES, frames.DONE):
            id, exchange, _ = self._request
            if frame.kind == frames.DONE and frame.id != id:
                raise FrameError("a reply to another request")
            exchange.feed(frame)
            if frame.kind == frames.DONE:
                self._end_request()
        else:
            raise FrameError("a frame that nobody asked for")

    def _died(self, frame: Frame) -> None:
        cause, status = frame.meta.get("cause"), frame.meta.get("status", 0)
        if cause not in _TOLD or type(status) is not int or not -128 < status < 256:
            raise FrameError("a malformed cause of death")
        if self._request:
            self._request[1].feed(frame)
        in_files, thrashing = frame.meta.get("in_files"), frame.meta.get("thrashing") is True
        if type(in_files) is not int or not 0 <= in_files <= self.limits.memory:
            in_files = 0
        self._record(
            Death(cause, status, idle=frame.id == 0, in_files=in_files, thrashing=thrashing)
        )


def _dump(content: dict[str, Any]) -> bytes:
    """As UTF-8, which is the measure of the limit on code."""
    return encodable(_to_json(content)).encode()


def _death_of(ending: Ending) -> Death:
    if ending.oom:
        return Death("oom")
    if ending.reason:
        return Death("evicted", ending.exit_code, one_line(ending.reason))
    last_words = one_line(ending.stderr.strip().rpartition("\n")[2])
    return Death("engine" if ending.engine_lost else "vanished", ending.exit_code, last_words)
