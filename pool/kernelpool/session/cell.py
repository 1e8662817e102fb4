"""One request, run to its end: the deadline, the interrupt, and the verdict."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

from ..config import Settings
from ..errors import KernelPoolError
from ..kernel import Death, Exchange, Kernel, Message
from ..result import Fate, Output, Result, Status
from ..tasks import resolve, settled
from . import notices
from .notices import Loss
from .seat import Seat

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
        on_output: Callable[[Output], None] | None = None,
        on_message: Callable[[Message], None] | None = None,
        on_timeout: Literal["replace", "interrupt"] = "interrupt",
        quiet: bool = False,
        **flags: Any,
    ) -> None:
        self.request = request
        self.reply: dict[str, Any] | None = None
        self.halted: Halt | None = None
        self.quiet = quiet
        self.output_size = 0
        self._flags = flags | ({"quiet": True} if quiet else {"echo": True} if on_message else {})
        self._timeout = timeout
        self._on_timeout = on_timeout
        self._on_output = on_output
        self._on_message = on_message
        self._wake: asyncio.Future[None] | None = None
        self._ended = False
        self._abandoned = False
        self._told: list[Loss] = []
        self._refusals: list[str] = []

    @property
    def is_code(self) -> bool:
        return self.request.type == "execute_request" and not self.quiet

    def halt(self, why: Halt = "interrupted") -> None:
        """Stop it: with SIGINT, and with the sandbox if that is not heeded."""
        if not self.halted:
            self.halted = why
            if self._wake:
                resolve(self._wake, None)

    def abandon(self, seat: Seat) -> None:
        """Nobody will read the result, so what it would have told goes to the next."""
        self._abandoned = True
        seat.untold[:0], self._told = self._told, []
        self.halt()

    async def run(self, seat: Seat, settings: Settings) -> Result:
        for last_try in (False, True):
            kernel = await seat.live()
            if self.halted:
                return Result(status="interrupted", exit_code=130, notice=notices.NOT_STARTED)
            earlier = len(seat.untold)
            exchange = Exchange(settings.limits, self._on_output, self._on_message)
            started = time.monotonic()
            await self._attend(kernel, exchange, seat)
            self.reply = exchange.reply
            if self.reply is not None:
                break
            if seat.kernel is kernel:
                await settled(seat.bury(), None)
            # It was dead already when the request came, so nothing ran and nothing runs twice.
            if last_try or self.halted or not kernel.died.result().idle:
                break
        seconds, self.output_size = time.monotonic() - started, exchange.size
        if kernel.refusals and not self.quiet:
            self._refusals = list(kernel.refusals)
            kernel.refusals.clear()
        death = kernel.died.result() if self.reply is None else None
        if death and seat.keepsake.variables:
            # The result may say "restored" only once it is so. If this fails, the next call tries.
            with contextlib.suppress(KernelPoolError):
                await seat.live()
        death = death and self._blame_the_halt(death, exchange, seat)
        return self._result(exchange, death, seat, earlier, settings, seconds)

    async def _attend(self, kernel: Kernel, exchange: Exchange, seat: Seat) -> None:
        """Wait until the kernel has replied, or is dead."""
        loop = asyncio.get_running_loop()
        self._ended, self._wake = False, loop.create_future()
        request, tools = self.request, seat.desk.toolbox.specs
        if self.is_code and tools != seat.bound_tools:
            request = replace(request, content=request.content | {"kernelpool_tools": tools})
            seat.bound_tools = tools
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
        if seat.kernel is kernel:
            await settled(seat.bury(self._why(notices.IGNORED_INTERRUPT), self.halted), None)
        await settled(kernel.died, None)
        exchange.reply = None  # one that crossed our STOP speaks of a state that is gone

    def _why(self, if_interrupted: str) -> Loss:
        if self.quiet:
            return Loss(notices.NO_ANSWER)
        if self.halted == "timeout":
            return Loss(notices.timeout(self._timeout), advice=notices.TIMEOUT_ADVICE)
        return Loss(if_interrupted)

    def _blame_the_halt(self, death: Death, exchange: Exchange, seat: Seat) -> Death:
        """A kernel that our own SIGINT killed has not crashed."""
        ours = self.halted and exchange.interrupted
        if not (ours and (death.cause, death.status) == _KILLED_BY_SIGINT and seat.untold):
            return death
        why = self._why(notices.INTERRUPTED)
        seat.untold[-1] = replace(seat.untold[-1], what=why.what, advice=why.advice)
        return Death("stopped")

    def _end(self) -> None:
        self._ended = True
        if self._wake:
            resolve(self._wake, None)

    def _used_a_shell(self, stdout: str) -> bool:
        code = str(self.request.content.get("code"))
        return ("!" in code or "%" in code) and bool(notices.SHELL_FAILURE.search(stdout[-2000:]))

    def _verdict(self, exchange: Exchange, death: Death | None) -> tuple[Status, int]:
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
        seat: Seat,
        earlier: int,
        settings: Settings,
        seconds: float,
    ) -> Result:
        status, exit_code = self._verdict(exchange, death)
        transcript = exchange.transcript
        stdout, stderr = transcript.printed("stdout"), transcript.printed("stderr")
        error = transcript.error() if status == "error" else None
        losses = seat.untold if death else seat.untold[:earlier]
        if losses and not (self.quiet or self._abandoned):
            self._told, seat.untold = losses, seat.untold[len(losses) :]
        if death and (death.cause == "closed" or not losses):
            losses = [Loss(f"Interrupted: {seat.why_closed}")]
        told = [loss.earlier() for loss in losses]
        if death:
            told[-1] = losses[-1].now()
        elif status == "timeout":
            told += [notices.timeout(self._timeout), notices.KEPT, notices.TIMEOUT_ADVICE]
        elif status == "interrupted":
            told += [notices.INTERRUPTED, notices.KEPT]
        elif not self._refusals and (error or stderr or (stdout and self._used_a_shell(stdout))):
            told.append(notices.wall(error, stdout[-2000:] + stderr[-2000:], settings) or "")
        told += self._refusals
        told += notices.truncation(exchange, settings.limits)
        workspace = _worst([loss.workspace for loss in losses])
        return Result(
            status=status,
            exit_code=exit_code,
            state=_worst([loss.state for loss in losses]),
            workspace=workspace,
            stdout=stdout,
            stderr=stderr,
            value=transcript.value,
            error=error,
            images=transcript.images(),
            outputs=transcript.outputs(),
            files=exchange.files,
            seconds=seconds,
            truncated=exchange.cut or exchange.dropped > 0,
            notice=" ".join(filter(None, told)) or None,
        )


def _worst(fates: list[Fate]) -> Fate:
    return "lost" if "lost" in fates else "restored" if "restored" in fates else "kept"
