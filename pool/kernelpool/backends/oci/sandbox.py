"""The owner's end of a shim, and the stream to its sandbox."""

from __future__ import annotations

import asyncio
import json
import logging
import os
import signal
from collections.abc import Mapping
from contextlib import aclosing, suppress
from typing import Any

from ...errors import BackendError
from ...tasks import within
from ..base import Ending
from ..link import Link
from ..policy import FULL_SHARES
from ..threads import in_daemon_thread
from . import shim, state
from .fork_server import ForkServer, exit_of

log = logging.getLogger("kernelpool")

# The shim gives up on a command first, and says which.
_ANSWER_SECONDS = shim.COMMAND_SECONDS + 10


class RuntimeFailed(BackendError):
    """The message is the bare cause."""


class ShimProcess:
    """A process that runs shim.py, which describes what is said here."""

    def __init__(self, server: ForkServer, plan: Mapping[str, Any]) -> None:
        self._server = server
        self._pid = 0  # until it has told us
        self._hung = False
        self._lock = asyncio.Lock()
        self._received = b""
        self._ending: Ending | None = None
        try:
            with (
                Link.pipes() as (self._control, stdin, stdout),
                Link.pipes() as (self.stream, *stream),
            ):
                # Linux keeps 15 bytes of a process's name.
                name = f"kp-{plan['name'].removeprefix(state.PREFIX)[:12]}"
                server.fork(name, (stdin, stdout, *stream))
        except OSError as error:
            raise BackendError(
                f"Could not start a sandbox's shim: {error}. "
                "Check this process's limits on open files and processes (`ulimit -a`)."
            ) from error
        # As text, which the shim writes out as it is: parsed, it would stay in its memory.
        self.send({**plan, "config": json.dumps(plan["config"])} if "config" in plan else plan)

    def send(self, message: object) -> None:
        self._control.write(json.dumps(message).encode() + b"\n")

    async def outcome(self) -> None:
        """Of what was last sent. Raises RuntimeFailed."""
        while (message := await self._receive()) and "pid" in message:
            pass
        if message is None:
            raise RuntimeFailed("its shim was killed, or does not answer")
        if error := message.get("error"):
            raise RuntimeFailed(error)

    async def end(self) -> Ending | None:
        """Have it remove the sandbox, and exit. None if it did not live to do so."""
        try:
            self.send(None)
            while await self._receive():
                pass
        finally:
            self._control.close()
            self.stream.close()
        if self._pid:
            # One that hangs still holds its link, so the number cannot be another's.
            if self._hung:
                with suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGKILL)
            await exit_of(lambda: not os.path.exists(f"/proc/{self._pid}"))
        elif self._hung:
            self._server.kill()
        return self._ending

    async def _receive(self) -> dict[str, Any] | None:
        async with self._lock:
            while b"\n" not in self._received:
                try:
                    if not await within(self._fill(), _ANSWER_SECONDS):
                        self._hung = False
                        return None
                except (OSError, asyncio.TimeoutError):
                    self._hung = True
                    return None
            line, _, self._received = self._received.partition(b"\n")
        message: dict[str, Any] = json.loads(line)
        self._pid = message.get("pid", self._pid)
        if "ending" in message:
            self._ending = Ending(**message["ending"])
        return message

    async def _fill(self) -> bool:
        # Kept here, so that a caller who is cancelled loses nothing.
        data = await self._control.read()
        self._received += data
        return bool(data)


class OciSandbox:
    """A Sandbox. Its maker calls `created` and `start`, and `destroy` if either fails."""

    def __init__(self, plan: Mapping[str, Any], *, server: ForkServer) -> None:
        self.id = str(plan["name"]).removeprefix(state.PREFIX)
        self._folder = plan["folder"]
        cpu = plan["config"]["linux"]["resources"].get("cpu", {})
        self._low_priority = cpu.get("shares", FULL_SHARES) < FULL_SHARES
        self._owner = os.getpid()
        self._shim = ShimProcess(server, plan)

    async def created(self) -> None:
        """Wait until it stands within its cgroup. It has run nothing yet."""
        await self._shim.outcome()

    async def start(self) -> None:
        self._shim.send(["start"])
        await self._shim.outcome()

    async def read(self) -> bytes:
        try:
            return await self._shim.stream.read()
        except OSError:
            return b""

    def write(self, data: bytes) -> None:
        self._shim.stream.write(data)

    async def promote(self) -> None:
        if self._low_priority:
            self._shim.send(["update", "--cpu-share", str(FULL_SHARES)])
            try:
                await self._shim.outcome()
            except RuntimeFailed as failure:
                # It works as well at a low share. If it has died, its stream says so.
                log.info("Sandbox %s keeps a low share of CPU time: %s", self.id, failure)

    async def destroy(self) -> Ending:
        if os.getpid() != self._owner:
            return Ending()  # a forked child that unwinds its stack leaves its parent's alone
        if ending := await self._shim.end():
            return ending
        with suppress(BackendError):
            await remove_orphan(self._folder, even_if_running=True)
        return Ending(engine_lost=True)


async def remove_orphan(folder: str, *, even_if_running: bool = False) -> bool:
    """Remove a sandbox if its shim has been killed. Returns whether it did."""
    with state.abandoned(folder) as plan:
        if plan is None:
            return False
        # Reading another process's /proc entry waits for as long as that process is stuck.
        if not even_if_running and await in_daemon_thread(lambda: state.is_running(plan)):
            return False
        async with aclosing(ForkServer()) as server:
            await ShimProcess(server, plan).end()
        return not os.path.exists(folder)
