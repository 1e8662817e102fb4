"""One command in a session's sandbox: its input, its output, its deadline and its result."""

from __future__ import annotations

import asyncio
import errno
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Literal

from ...arguments import SIGKILL, CommandArguments
from ...config import Settings
from ...kernel import Death, Kernel
from ...kernel.children import Command
from ...kernel.disk import DiskFull, fullness
from ...kernel.transcript import Transcript
from ...kernel_image.guest.frames import CHUNK
from ...limits import MIB
from ...relay import OutputSink
from ...result import Output, Result, Status
from ...tasks import resolve, settled
from .. import notices
from ..losses import Loss, worst
from ..recovery.replacement import SandboxSlot
from . import hints
from .output_log import Chunk, OutputLog

Halt = Literal["timeout", "killed", "pool_closed"]


class LocalProcess:
    """One in the `background` streams all its output, of which the latest is kept."""

    def __init__(
        self,
        kernel: Kernel,
        arguments: CommandArguments,
        background: bool,
        settings: Settings,
        in_use: Callable[[], AbstractContextManager[None]],
        sink: OutputSink | None = None,
    ) -> None:
        self.id = secrets.token_hex(8)
        self.arguments = arguments
        self.background = background
        self.result: Result | None = None
        self.halted: Halt | None = None
        self.unread = background  # so its result must not be the one that tells of a loss
        self._settings, self._in_use, self._sink = settings, in_use, sink
        self._timeout = arguments.timeout
        self._disk_full: DiskFull | None = None
        self._cap = cap = settings.limits.output
        self._log = OutputLog(max(cap, MIB) if background else cap, slides=background)
        self._loop = loop = asyncio.get_running_loop()
        self._news: asyncio.Future[None] = loop.create_future()
        self._halting: asyncio.Future[None] = loop.create_future()
        self._ended: asyncio.Future[None] = loop.create_future()
        self._writing = asyncio.Lock()
        self._written: asyncio.Future[bool] | None = None
        self._stdin_open = background and arguments.stdin is None
        order = {
            "command": arguments.command,
            "cwd": arguments.cwd,
            "env": arguments.env,
            "stdin": self._stdin_open or bool(arguments.stdin),
            "output": None if background else cap,
        }
        self.child = Command(kernel, order, self._on_bytes)

    @property
    def pid(self) -> int:
        return self.child.pid

    @property
    def command(self) -> str:
        return self.arguments.line

    @property
    def running(self) -> bool:
        return self.result is None

    # Output

    @property
    def offset(self) -> int:
        return self._log.end

    def printed(self, stream: str) -> bytes:
        return b"".join(chunk.data for chunk in self._log.since(0) if chunk.stream == stream)

    def _on_bytes(self, stream: str, data: bytes) -> None:
        offset = self._log.end
        self._log.add(stream, data)
        self._announce()
        if self._sink:
            for output in self._log.outputs(offset):
                self._sink(output)

    def _announce(self) -> None:
        news, self._news = self._news, self._loop.create_future()
        resolve(news, None)

    async def _until_past(self, offset: int, seconds: float | None = None) -> None:
        if self.running and offset >= self._log.end:
            with self._in_use():
                await settled(self._news, seconds)

    async def read(
        self, since: int, seconds: float | None = None
    ) -> tuple[list[Output], int, bool]:
        """The output after an offset, once there is any; the next offset; whether more may come."""
        await self._until_past(since, seconds)
        return self._log.outputs(since), max(since, self._log.end), self.running

    async def chunks(self, since: int = 0) -> AsyncIterator[Chunk]:
        while self.running or since < self._log.end:
            await self._until_past(since)
            for chunk in self._log.since(since):
                since = chunk.offset + len(chunk.data)
                yield chunk

    # Input

    async def write(self, data: bytes) -> None:
        with self._in_use():
            async with self._writing:
                if not (self._stdin_open and await self._feed(data, self._settings.timeout)):
                    message = "The command has ended, or its standard input is closed"
                    raise BrokenPipeError(errno.EPIPE, message)

    async def close_stdin(self) -> None:
        async with self._writing:
            if self._stdin_open:
                await self._drain(self._settings.timeout)
                self._stdin_open = False
                self.child.close_stdin()

    async def _feed(self, data: bytes, seconds: float | None) -> bool:
        for at in range(0, len(data), CHUNK):
            if not await self._drain(seconds):
                return False
            self._written = self.child.write(data[at : at + CHUNK])
        return await self._drain(seconds)

    async def _drain(self, seconds: float | None) -> bool:
        if self._written and not await settled(self._written, seconds):
            message = f"The command did not read its standard input for {seconds:g} s"
            raise TimeoutError(errno.ETIMEDOUT, message)
        return not self._written or self._written.result()

    async def _feed_all(self, data: bytes) -> None:
        await self._feed(data, None)  # a command need not read all that it is given
        self.child.close_stdin()

    # Its end

    def halt(self, why: Halt = "killed") -> None:
        self.halted = self.halted or why
        resolve(self._halting, None)

    async def kill(self, signal: int = SIGKILL) -> None:
        if signal != SIGKILL:
            self.child.signal(signal)
        elif self.running:
            self.halt()
            await self.ended()

    async def wait(self, seconds: float | None = None) -> Result | None:
        if self.running:
            with self._in_use():
                await settled(self._ended, seconds)
        return self.result

    async def ended(self) -> Result:
        await settled(self._ended, None)
        assert self.result
        return self.result

    async def supervise(self, slot: SandboxSlot) -> Result:
        """Run it to its end."""
        started, child, stdin = time.monotonic(), self.child, self.arguments.input
        feeding = self._loop.create_task(self._feed_all(stdin)) if stdin else None
        ends: list[asyncio.Future[None] | asyncio.Future[Death]] = [child.died, self._halting]
        seconds = self._timeout and min(self._timeout, 1e9)
        await asyncio.wait(ends, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if not child.died.done():
            self.halt("timeout")
        death = await child.stop()
        if feeding:
            await feeding
        seconds, loss = time.monotonic() - started, None
        self.arguments = replace(self.arguments, stdin=None)  # the process may be kept for long
        if death.with_sandbox:
            loss = await slot.loss_of(child.main)
        elif child.main.volume and not self.unread:
            self._disk_full = await fullness(child.main, self._settings.control_timeout)
        self.result = self._result(death, loss, slot, seconds)
        resolve(self._ended, None)
        self._announce()
        return self.result

    def _outcome(self, death: Death) -> tuple[Status, int]:
        if death.cause in ("oom", "host_oom"):
            return "oom", 137
        if death.with_sandbox and death.cause not in ("stopped", "closed"):
            return "crashed", 137
        if death.cause == "exit":
            code = death.status or 0
            return "error" if code else "ok", 128 - code if code < 0 else code
        return ("timeout", 124) if self.halted == "timeout" else ("interrupted", 137)

    def _result(self, death: Death, loss: Loss | None, slot: SandboxSlot, seconds: float) -> Result:
        settings, exchange, transcript = self._settings, self.child.exchange, Transcript()
        status, exit_code = self._outcome(death)
        skipped = max(self._log.start, self._log.end - self._cap) if self.background else 0
        for output in self._log.outputs(skipped, final=True):
            transcript.add_text(output["name"], output["text"])
        stdout, stderr = transcript.printed("stdout"), transcript.printed("stderr")
        losses = [] if self.unread else slot.untold(besides=loss)
        told = [notices.loss(each, settings, subject="command") for each in losses]
        if loss:
            losses.append(loss)
            told.append(
                notices.loss(replace(loss, bystander="command"), settings, in_this_cell=True)
            )
        elif death.cause != "exit":
            why = "oom" if status == "oom" else self.halted or "killed"
            told.append(notices.command_stopped(why, self._timeout, settings.limits))
        elif exit_code and not (self.child.refusals or self._disk_full):
            told.append(hints.explain(None, stdout[-2000:] + stderr[-2000:], settings) or "")
        if self._disk_full:
            told.append(notices.disk_full(self._disk_full, settings.limits))
        if exchange.outside and not loss:
            told.append(hints.not_returned(exchange))
            slot.note_scratch(exchange.outside)
        is_first = False
        if not self.unread:
            told += [*self.child.refusals, *notices.not_saved(slot.notes)]
            self.child.refusals.clear()
            slot.notes, is_first, slot.is_new = [], slot.is_new, False
        if exchange.cut or skipped:
            told.append(notices.text_cut(self._cap, "start" if skipped else "middle"))
        return Result(
            status=status,
            exit_code=exit_code,
            state=worst([each.state for each in losses]),
            workspace=worst([each.workspace for each in losses]),
            stdout=stdout,
            stderr=stderr,
            outputs=transcript.outputs(),
            files=exchange.files,
            seconds=seconds,
            truncated=exchange.cut or skipped > 0,
            notice=" ".join(filter(None, told)) or None,
            new_session=is_first,
            usage=exchange.usage(seconds),
        )
