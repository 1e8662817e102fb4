"""A session's further kernels. Each has its own queue, and is started again when it has ended."""

from __future__ import annotations

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...arguments import LANGUAGE, ContextArguments
from ...config import Settings
from ...errors import BackendError, LimitExceeded, NoSuchContext
from ...kernel import Exchange, Message
from ...kernel.children import Child
from ...limits import MAX_CONTEXTS, format_size
from ...records import ContextInfo
from ...result import Result
from ...spec import WORKSPACE
from ...tasks import Tasks, settled
from ...text import listing, one_line
from ..losses import Loss, Stopped
from ..recovery.replacement import SandboxSlot
from .cell import Cell
from .queue import RequestQueue

START_SECONDS = 60.0
_BUILD = "Build an image with `kernelpool image build --with {}`, and give it as the pool's image."
_HOW_TO_ADD = {
    "bash": _BUILD.format("bash-kernel"),
    "javascript": _BUILD.format("deno"),
    "typescript": _BUILD.format("deno"),
}
_ANY_KERNEL = (
    "Install a Jupyter kernel for it, with its kernelspec, in an image of your own, and build on "
    "that with `kernelpool image build --base IMAGE`."
)


class LocalContext:
    """To a Cell it is what the SandboxSlot is for the main kernel."""

    def __init__(self, info: ContextInfo, slot: SandboxSlot, settings: Settings, tasks: Tasks):
        self.info = info
        self.queue = RequestQueue(settings)
        self.kernel: Child | None = None
        self.losses: list[Loss] = []
        self.bound_tools: list[dict[str, Any]] = []
        self.has_state = False  # a cell has run in it, and no loss of that is recorded yet
        self.closed = False
        self._slot, self._settings, self._tasks = slot, settings, tasks
        self._starting: asyncio.Task[None] | None = None
        self._ending: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        info = self.info
        return info.id if info.id == info.language else f"{info.language} (context {info.id})"

    @property
    def is_live(self) -> bool:
        return bool(self.kernel and self.kernel.alive and self.kernel.main is self._slot.kernel)

    @property
    def is_wanted(self) -> bool:
        return bool(self.kernel or self.has_state or self.losses or self.queue.has_waiters)

    @property
    def is_at_risk(self) -> bool:
        """Its variables go, or have just gone, with the sandbox that the session has."""
        kernel = self.kernel
        if not (self.has_state and kernel and kernel.main is self._slot.kernel):
            return False
        return not kernel.died.done() or kernel.died.result().with_sandbox

    async def live(self) -> Child:
        while not (self.kernel and self.is_live):
            await settled(starting := self.replacement(), None)
            starting.result()
        return self.kernel

    def replacement(self) -> asyncio.Task[None]:
        if not self._starting or self._starting.done():
            self._starting = self._tasks.spawn(self._start(), awaited=True)
        return self._starting

    def check_open(self) -> None:
        if self.closed:
            raise no_such_context(self.info.id)

    async def _start(self) -> None:
        self.check_open()
        await settled(self.salvage(), None)
        kernel, exchange = await start_kernel(self._slot, self.info.language, self.info.cwd)
        if self.closed or not kernel.alive or (exchange.reply or {}).get("status") != "ok":
            failure = self._failure(kernel, exchange)
            await kernel.stop()
            self._slot.lifecycle.check_open()
            self.check_open()
            raise failure
        self.kernel, self._ending, self.bound_tools = kernel, None, []

    def _failure(self, kernel: Child, exchange: Exchange) -> Exception:
        language = self.info.language
        if (exchange.reply or {}).get("status") == "missing":
            others = listing(languages_in(exchange.reply), 20)
            return ValueError(
                f"The image has no kernel for {language}; it has {others}. "
                + _HOW_TO_ADD.get(language, _ANY_KERNEL)
            )
        why = f"it was not ready within {START_SECONDS:g} s"
        if kernel.died.done():
            death = kernel.died.result()
            if death.cause in ("oom", "host_oom"):
                return LimitExceeded(
                    f"A {language} kernel does not fit in what is left of the sandbox's "
                    f"{format_size(self._settings.limits.memory)} of memory. Free some."
                )
            said = one_line(exchange.transcript.printed("stderr").strip()[-300:], 300)
            why = "the sandbox ended" if death.with_sandbox else said or f"status {death.status}"
        return BackendError(f"The {language} kernel did not start ({why}).")

    def salvage(self, stop: Stopped | None = None, reason: str | None = None) -> asyncio.Task[None]:
        """End its kernel, once, and record the loss. `stop` is the cause, unless it died first."""
        if not self._ending:
            self._ending = self._tasks.spawn(self._end(stop))
        return self._ending

    async def _end(self, stop: Stopped | None) -> None:
        lost = Loss(kernel=self.name, files="salvaged")
        found = [lost] if self.has_state else []
        if kernel := self.kernel:
            death = await kernel.stop()
            if not death.with_sandbox:
                lost.cause = stop if stop and death.cause == "stopped" else death
                found = found if death.idle else [lost]
            elif not death.idle:
                loss = await self._slot.loss_of(kernel.main)
                found = [lost, replace(loss, bystander="cell")]
        self.losses[:] = [*self.losses[:1], *found]
        self.kernel, self.has_state = None, False

    async def restart(self) -> None:
        await self.stop()
        async with self.queue.turn():
            self.losses.clear()
            await self.live()

    async def stop(self) -> None:
        """A cell that is running gets a result that says so."""
        if self._starting:
            await settled(self._starting, None)
        await settled(self.salvage(Stopped("context_ended")), None)


async def start_kernel(slot: SandboxSlot, language: str, cwd: str) -> tuple[Child, Exchange]:
    """With its answer to a first request, if it gave one."""
    hello = Message("kernelpool_request", {})
    if language == "python":
        hello = Message.execute("0", silent=True)
    for last_try in (False, True):
        kernel = Child(await slot.live(), {"language": language, "cwd": cwd})
        await kernel.started()
        exchange = await kernel.ask(hello, START_SECONDS, starting=True)
        if last_try or kernel.main.alive:
            break
    return kernel, exchange


def languages_in(reply: dict[str, Any] | None) -> list[str]:
    names = (reply or {}).get("languages")
    names = names[:100] if isinstance(names, list) else []
    return [name for name in names if isinstance(name, str) and LANGUAGE.fullmatch(name)]


def no_such_context(id: str) -> NoSuchContext:
    return NoSuchContext(
        f"The session has no context {one_line(id, 80)!r}. It may have been closed."
    )


class Contexts:
    """The kernel that `language=` starts has the language as its id."""

    def __init__(self, slot: SandboxSlot, settings: Settings, tasks: Tasks) -> None:
        self._slot, self._settings, self._tasks = slot, settings, tasks
        self._all: dict[str, LocalContext] = {}
        self._languages: list[str] = []

    @property
    def running(self) -> list[Cell]:
        return [each.queue.current for each in self._all.values() if each.queue.current]

    def at_risk(self) -> tuple[str, ...]:
        return tuple(each.name for each in self._all.values() if each.is_at_risk)

    def saved(self, *, empty: bool = False) -> tuple[tuple[str, str, str, bool], ...]:
        """As SavedState has them. `empty` is as they will be after a reset."""
        return tuple(
            (c.info.id, c.info.language, c.info.cwd, not empty and (c.has_state or bool(c.losses)))
            for c in self._all.values()
        )

    def inherit(self, saved: tuple[tuple[str, str, str, bool], ...]) -> None:
        self._all.clear()
        for id, language, cwd, has_state in saved[:MAX_CONTEXTS]:
            self._add(ContextInfo(id, language, cwd)).has_state = has_state

    def forget_variables(self) -> None:
        """The session is being reset, so nobody expects them."""
        for each in self._all.values():
            each.has_state = False
            each.losses.clear()

    def _add(self, info: ContextInfo) -> LocalContext:
        if len(self._all) >= MAX_CONTEXTS:
            raise LimitExceeded(
                f"A session can have {MAX_CONTEXTS} further kernels. Close one of "
                f"{listing(list(self._all), MAX_CONTEXTS)}."
            )
        context = self._all[info.id] = LocalContext(info, self._slot, self._settings, self._tasks)
        return context

    def get(self, id: str) -> LocalContext:
        if id not in self._all:
            raise no_such_context(id)
        return self._all[id]

    def _of(self, cell: Cell) -> LocalContext:
        if cell.context:
            return self.get(cell.context)
        assert cell.language
        info = ContextInfo(cell.language, cell.language, WORKSPACE)
        return self._all.get(info.id) or self._add(info)

    async def run(self, cell: Cell, check_session: Callable[[], None]) -> Result:
        context = self._of(cell)
        async with context.queue.turn(cell):
            context.check_open()
            check_session()
            try:
                result = await cell.run(self._slot, self._settings, context)
            finally:
                if not (cell.context or cell.kernel or context.is_wanted):
                    self._discard(context)  # the image may lack its language
            context.has_state |= cell.is_code and cell.reply is not None
            return result

    async def create(self, arguments: ContextArguments) -> ContextInfo:
        context = self._add(ContextInfo(secrets.token_hex(6), arguments.language, arguments.cwd))
        try:
            await context.live()
        except BaseException:
            self._discard(context)
            raise
        return context.info

    async def close(self, id: str) -> None:
        await asyncio.shield(self._discard(self.get(id)))

    def _discard(self, context: LocalContext) -> asyncio.Task[None]:
        if self._all.get(context.info.id) is context:
            del self._all[context.info.id]
        context.closed = True
        return self._tasks.spawn(context.stop())

    async def languages(self) -> list[str]:
        if not self._languages:
            kernel, exchange = await start_kernel(self._slot, "", WORKSPACE)
            await kernel.stop()
            if not languages_in(exchange.reply):
                raise BackendError("The sandbox did not say which kernels it has.")
            self._languages = languages_in(exchange.reply)
        return list(self._languages)

    def list(self) -> list[ContextInfo]:
        return [each.info for each in self._all.values()]
