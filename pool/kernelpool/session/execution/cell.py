"""One request, run to its end: the deadline, the interrupt, and the result."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from ...config import Settings
from ...errors import Closed, KernelPoolError
from ...kernel import Death, Exchange, Kernel, Message
from ...kernel.disk import DiskFull, fullness
from ...result import Output, Result, Status
from ...tasks import resolve, settled
from .. import notices
from ..losses import Loss, NotSaved, Stopped, worst
from ..recovery.replacement import SandboxSlot
from . import hints

GRACE_SECONDS = 2.0
_KILLED_BY_SIGINT = ("exit", -2)

Halt = Literal["timeout", "interrupted"]
_EXIT_CODES = {"ok": 0, "error": 1, "timeout": 124, "oom": 137, "interrupted": 130}


class Cell:
    """Any shell request. The callbacks run on the loop, and must neither block nor raise.

    `on_message` gets each of the kernel's messages but `status`; the reply is left in `reply`.
    A `quiet` request is the pool's own: it takes no output or notice that is due to a cell.
    """

    def __init__(
        self,
        request: Message,
        timeout: float,
        *,
        on_message: Callable[[Message], None] | None = None,
        on_timeout: Literal["replace", "interrupt"] = "interrupt",
        quiet: bool = False,
        **flags: Any,
    ) -> None:
        self.request = request
        self.reply: dict[str, Any] | None = None
        self.halted: Halt | None = None
        self.shutting_down = False  # the reason for an interrupt
        self.quiet = quiet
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
        slot.losses[:0], self._reported = self._reported, []
        slot.notes[:0], self._notes = self._notes, []
        slot.is_new, self._is_first = slot.is_new or self._is_first, False
        self.halt()

    async def run(self, slot: SandboxSlot, settings: Settings) -> Result:
        for last_try in (False, True):
            if not (self.halted or slot.is_live):
                await self.wait_for(slot.replacement())
            if self.halted:
                slot.lifecycle.check_open()
                return Result(status="interrupted", exit_code=130, notice=notices.NOT_STARTED)
            kernel = await slot.live()
            earlier = len(slot.losses)
            exchange = Exchange(settings.limits, self.on_output, self._on_message)
            started = time.monotonic()
            await self._wait_for_reply(kernel, exchange, slot)
            self.reply = exchange.reply
            if self.reply is not None:
                break
            if slot.kernel is kernel:
                await settled(slot.salvage(), None)
            # It was dead already when the request came, so nothing ran and nothing runs twice.
            if last_try or self.halted or not kernel.died.result().idle:
                break
        seconds, self.output_size = time.monotonic() - started, exchange.size
        if kernel.refusals and not self.quiet:
            self._refusals = list(kernel.refusals)
            kernel.refusals.clear()
        death = kernel.died.result() if self.reply is None else None
        if kernel.volume and self.is_code and not death:
            self._disk_full = await fullness(kernel, settings.control_timeout)
        if death and slot.recovery.variables:
            # The result may say "restored" only once it is so. If this fails, the next call tries.
            with contextlib.suppress(KernelPoolError):
                await slot.live()
        death = death and self._attribute_to_halt(death, exchange, slot)
        return self._result(exchange, death, slot, earlier, settings, seconds)

    async def _wait_for_reply(self, kernel: Kernel, exchange: Exchange, slot: SandboxSlot) -> None:
        """Wait until the kernel has replied, or is dead."""
        loop = asyncio.get_running_loop()
        self._ended, self._wake = False, loop.create_future()
        request, tools = self.request, slot.tools.toolbox.specs
        if self.is_code and tools != slot.bound_tools:
            request = replace(request, content=request.content | {"kernelpool_tools": tools})
            slot.bound_tools = tools
        kernel.send(request, exchange, self._end, **self._flags)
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
        if slot.kernel is kernel:
            await settled(slot.salvage(self._stop("ignored_interrupt"), self.halted), None)
        await settled(kernel.died, None)
        exchange.reply = None  # one that crossed our STOP speaks of a state that is gone

    def _stop(self, if_interrupted: Literal["interrupted", "ignored_interrupt"]) -> Stopped:
        if self.quiet:
            return Stopped("no_answer")
        if self.shutting_down and self.halted != "timeout":
            return Stopped("shutdown")
        return Stopped("timeout" if self.halted == "timeout" else if_interrupted, self._timeout)

    def _attribute_to_halt(self, death: Death, exchange: Exchange, slot: SandboxSlot) -> Death:
        """A kernel that our own SIGINT killed has not crashed."""
        ours = self.halted and exchange.interrupted
        if not (ours and (death.cause, death.status) == _KILLED_BY_SIGINT and slot.losses):
            return death
        slot.losses[-1].cause = self._stop("interrupted")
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
        elif death.cause == "closed":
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
        losses = slot.losses[: None if death else earlier]
        if losses and not (self.quiet or self._abandoned):
            self._reported = losses
            del slot.losses[: len(losses)]
        if death and (death.cause == "closed" or not losses):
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
            slot.scratch = tuple(dict.fromkeys([*exchange.outside, *slot.scratch]))[:3]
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
        )
