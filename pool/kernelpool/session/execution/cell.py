"""One request, run to its end: the deadline, the interrupt, and the result."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from ...config import Settings
from ...errors import Closed
from ...kernel import Death, Exchange, Message
from ...kernel.channel import Channel
from ...kernel.disk import DiskFull, fullness
from ...result import Output, Result, Status
from ...tasks import resolve, settled
from .. import notices
from ..losses import Loss, NotSaved, Stopped, worst
from ..recovery.replacement import SandboxSlot
from . import hints

if TYPE_CHECKING:
    from .contexts import LocalContext

GRACE_SECONDS = 2.0
_KILLED_BY_SIGINT = ("exit", -2)

Halt = Literal["timeout", "interrupted"]
_EXIT_CODES = {"ok": 0, "error": 1, "timeout": 124, "oom": 137, "interrupted": 130}


class Cell:
    """Any shell request. The callbacks run on the loop, and must neither block nor raise.

    `on_message` gets each of the kernel's messages but `status`; the reply is left in `reply`.
    A `quiet` request is the pool's own: it takes no output or notice that is due to a cell.
    With a `language` or the id of a `context`, it is for a further kernel.
    """

    def __init__(
        self,
        request: Message,
        timeout: float,
        *,
        on_message: Callable[[Message], None] | None = None,
        on_timeout: Literal["replace", "interrupt"] = "interrupt",
        quiet: bool = False,
        language: str | None = None,
        context: str | None = None,
        **flags: Any,
    ) -> None:
        self.request = request
        self.reply: dict[str, Any] | None = None
        self.halted: Halt | None = None
        self.shutting_down = False  # the reason for an interrupt
        self.quiet = quiet
        self.kernel: Channel | None = None  # once it has been sent to one
        self.language, self.context = language, context
        self.on_output: Callable[[Output], None] | None = None
        self.output_size = 0
        self._flags = flags | ({"quiet": True} if quiet else {"echo": True} if on_message else {})
        self._timeout = timeout
        self._on_timeout = on_timeout
        self._on_message = on_message
        self._wake: asyncio.Future[None] | None = None
        self._ended = False
        self._abandoned = False
        self._reported: list[Loss] = []
        self._notes: list[NotSaved] = []
        self._further: LocalContext | None = None
        self._is_first = False
        self._refusals: list[str] = []
        self._disk_full: DiskFull | None = None

    @property
    def is_code(self) -> bool:
        return self.request.type == "execute_request" and not self.quiet

    def halt(self, why: Halt = "interrupted") -> None:
        """Stop it: with SIGINT, and with the sandbox if that is not heeded."""
        if not self.halted:
            self.halted = why
            if self._wake:
                resolve(self._wake, None)

    async def wait_for(self, task: asyncio.Task[None]) -> None:
        """Before it runs: wait until the task is done, or this cell is halted."""
        if not self.halted:
            self._wake = wake = asyncio.get_running_loop().create_future()
            task.add_done_callback(lambda _: resolve(wake, None))
            await wake
            if task.done() and not task.cancelled():
                task.result()

    def abandon(self, slot: SandboxSlot) -> None:
        """Nobody will read the result, so what it would have reported goes to the next."""
        self._abandoned = True
        (self._further or slot).losses[:0], self._reported = self._reported, []
        slot.notes[:0], self._notes = self._notes, []
        slot.is_new, self._is_first = slot.is_new or self._is_first, False
        self.halt()

    async def run(
        self, slot: SandboxSlot, settings: Settings, further: LocalContext | None = None
    ) -> Result:
        self._further, owner = further, further or slot  # of its kernel
        for last_try in (False, True):
            if not (self.halted or owner.is_live):
                await self.wait_for(owner.replacement())
            if self.halted:
                slot.lifecycle.check_open()
                return Result(status="interrupted", exit_code=130, notice=notices.NOT_STARTED)
            kernel = await owner.live()
            earlier = len(owner.losses)
            exchange = Exchange(settings.limits, self.on_output, self._on_message)
            started = time.monotonic()
            await self._wait_for_reply(kernel, exchange, slot)
            self.reply = exchange.reply
            if self.reply is not None:
                break
            if owner.kernel is kernel:
                await settled(owner.salvage(), None)
            # It was dead already when the request came, so nothing ran and nothing runs twice.
            if last_try or self.halted or not kernel.died.result().idle:
                break
        seconds, self.output_size = time.monotonic() - started, exchange.size
        if kernel.refusals and not self.quiet:
            self._refusals = list(kernel.refusals)
            kernel.refusals.clear()
        death = kernel.died.result() if self.reply is None else None
        if (main := slot.kernel) and main.volume and self.is_code and not death:
            self._disk_full = await fullness(main, settings.control_timeout)
        if death and not further:
            await slot.finish_restore()
        death = death and self._attribute_to_halt(death, exchange, owner.losses)
        return self._result(exchange, death, slot, earlier, settings, seconds)

    async def _wait_for_reply(self, kernel: Channel, exchange: Exchange, slot: SandboxSlot) -> None:
        """Wait until the kernel has replied, or is dead."""
        loop = asyncio.get_running_loop()
        self._ended, self._wake = False, loop.create_future()
        request, tools, owner = self.request, slot.tools.toolbox.specs, self._further or slot
        if self.is_code and tools != owner.bound_tools:
            request = replace(request, content=request.content | {"kernelpool_tools": tools})
            owner.bound_tools = tools
        kernel.send(request, exchange, self._end, **self._flags)
        self.kernel = kernel
        deadline = loop.call_later(min(self._timeout, 1e9), self.halt, "timeout")
        try:
            await self._wake
        finally:
            deadline.cancel()
        if self._ended:
            self.halted = None  # it was over before anything was done about it
            return
        if self.halted == "interrupted" or self._on_timeout == "interrupt":
            self._wake = loop.create_future()
            for _ in range(2):  # a bare `except:` or a clean-up may have taken the first
                kernel.interrupt()
                if await settled(self._wake, GRACE_SECONDS / 2):
                    return
        if owner.kernel is kernel:
            await settled(owner.salvage(self._stop("ignored_interrupt"), self.halted), None)
        await settled(kernel.died, None)
        exchange.reply = None  # one that crossed our STOP speaks of a state that is gone

    def _stop(self, if_interrupted: Literal["interrupted", "ignored_interrupt"]) -> Stopped:
        if self.quiet:
            return Stopped("no_answer")
        if self.shutting_down and self.halted != "timeout":
            return Stopped("shutdown")
        return Stopped("timeout" if self.halted == "timeout" else if_interrupted, self._timeout)

    def _attribute_to_halt(self, death: Death, exchange: Exchange, losses: list[Loss]) -> Death:
        """A kernel that our own SIGINT killed has not crashed."""
        ours = self.halted and exchange.interrupted
        if not (ours and (death.cause, death.status) == _KILLED_BY_SIGINT and losses):
            return death
        losses[-1].cause = self._stop("interrupted")
        return Death("stopped")

    def _end(self) -> None:
        self._ended = True
        if self._wake:
            resolve(self._wake, None)

    def _used_a_shell(self, stdout: str) -> bool:
        code = str(self.request.content.get("code"))
        return ("!" in code or "%" in code) and bool(hints.SHELL_FAILURE.search(stdout[-2000:]))

    def _status(self, exchange: Exchange, death: Death | None) -> tuple[Status, int]:
        status: Status
        if death is None:
            reply = exchange.reply or {}
            if self.halted == "timeout" or (self.halted and exchange.interrupted):
                status = self.halted
            elif reply.get("status", "ok") == "ok":
                status = "ok"
            else:
                code = reply.get("exit_code")
                return "error", code if type(code) is int and 0 < abs(code) < 2**31 else 1
        elif death.cause in ("oom", "host_oom"):
            status = "oom"
        elif death.cause == "closed" or (death.cause == "stopped" and not self.halted):
            status = "interrupted"
        elif self.halted and death.cause in ("stopped", "unresponsive"):
            status = self.halted
        else:
            code = death.status or 0
            return "crashed", 128 - code if code < 0 else code or 1
        return status, _EXIT_CODES[status]

    def _result(
        self,
        exchange: Exchange,
        death: Death | None,
        slot: SandboxSlot,
        earlier: int,
        settings: Settings,
        seconds: float,
    ) -> Result:
        status, exit_code = self._status(exchange, death)
        transcript = exchange.transcript
        stdout, stderr = transcript.printed("stdout"), transcript.printed("stderr")
        error = transcript.error() if status == "error" else None
        pending = (self._further or slot).losses
        losses = pending[: None if death else earlier]
        if losses and not (self.quiet or self._abandoned):
            self._reported = losses
            del pending[: len(losses)]
        if self._further and not (self.quiet or self._abandoned):
            losses = slot.untold(besides=losses[-1] if losses else None) + losses
        if death and not (losses and (self._further or death.cause != "closed")):
            losses = [Loss(slot.lifecycle.closed or Closed("The sandbox was given up."))]
        told = [notices.loss(loss, settings) for loss in losses]
        if death:
            told[-1] = notices.loss(losses[-1], settings, in_this_cell=True)
        elif status in ("timeout", "interrupted"):
            told.append(notices.survived(self._stop("interrupted")))
        elif not (self._refusals or self._disk_full) and (
            error or stderr or (stdout and self._used_a_shell(stdout))
        ):
            told.append(hints.explain(error, stdout[-2000:] + stderr[-2000:], settings) or "")
        if self._disk_full:
            told.append(notices.disk_full(self._disk_full, settings.limits))
        if exchange.outside and not death:
            told.append(hints.not_returned(exchange))
            slot.note_scratch(exchange.outside)
        if self.is_code and not self._abandoned:
            self._notes, slot.notes = [] if death else slot.notes, []
            self._is_first, slot.is_new = slot.is_new, False
        told += self._refusals + notices.not_saved(self._notes)
        told += notices.truncation(exchange, settings.limits)
        return Result(
            status=status,
            exit_code=exit_code,
            state=worst([loss.state for loss in losses]),
            workspace=worst([loss.workspace for loss in losses]),
            stdout=stdout,
            stderr=stderr,
            value=transcript.value,
            error=error,
            images=transcript.images(),
            tables=transcript.tables() if self.request.is_structured else [],
            charts=transcript.charts() if self.request.is_structured else [],
            outputs=transcript.outputs(),
            files=exchange.files,
            seconds=seconds,
            truncated=exchange.cut or exchange.dropped > 0,
            notice=" ".join(filter(None, told)) or None,
            new_session=self._is_first,
            usage=exchange.usage(seconds, out_of_memory=bool(death and death.cause == "oom")),
        )
