"""A session in this process. The public classes and the service's frontends are built on it."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import math
import os
import secrets
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from ..arguments import CellArguments
from ..config import Settings
from ..errors import Closed, LimitExceeded, check_process, pool_closed
from ..kernel import Kernel, Message
from ..records import Variable
from ..relay import OutputSink, Running
from ..result import Result
from ..tasks import Tasks, check_loop, settled
from ..text import one_line
from . import notices
from .execution.cell import Cell
from .execution.queue import RequestQueue
from .expiry import Expiry
from .history import History
from .lifecycle import Lifecycle, State, Trigger
from .losses import Ended, Loss
from .recovery.autosave import Autosave
from .recovery.checkpoint import Checkpoint, SavedState, state_of
from .recovery.slot import SandboxSlot, SandboxSource
from .recovery.variables import VariablesError
from .workspace.files import AsyncFiles
from .workspace.sandbox import SandboxWorkspace

if TYPE_CHECKING:
    from nbformat import NotebookNode


class SessionOwner(Protocol):
    """What a session needs of its pool."""

    image: str

    async def lease(self, key: str | None, restore: SavedState | None = None) -> LocalSession: ...

    async def acquire_slot(self, session: LocalSession) -> None: ...

    def release_slot(self, session: LocalSession, reason: str) -> None: ...

    def cell_ended(self, session: LocalSession, result: Result) -> None: ...

    def session_idle(self, session: LocalSession) -> None:
        """End it, or suspend it."""

    def session_closed(self, session: LocalSession, closed: Closed) -> None: ...


class SessionRecord(Protocol):
    """What the store holds under one key."""

    async def load(self) -> SavedState | None: ...

    async def save(self, state: SavedState) -> None: ...

    def mark_awake(self) -> object: ...

    def delete(self) -> asyncio.Task[None]: ...


class LocalSession:
    def __init__(
        self,
        key: str | None,
        settings: Settings,
        source: SandboxSource,
        tasks: Tasks,
        owner: SessionOwner,
        record: SessionRecord | None = None,
        state: State = State.REPLACING,
    ) -> None:
        self.key = key
        self.id = secrets.token_hex(8)  # of this lease; a later session of the key has another
        self.settings = settings
        self.lifecycle = Lifecycle(state)
        self.slot = SandboxSlot(self.lifecycle, settings, source, tasks)
        self.expiry = Expiry(settings, self._on_expiry)
        self.workspace = SandboxWorkspace(settings, self.in_use, self.kernel)
        self.files = AsyncFiles(self.workspace)
        self.on_close: list[Callable[[], object]] = []
        self._tasks = tasks
        self._owner = owner
        self._record = record
        self._pid = os.getpid()
        self._loop = asyncio.get_running_loop()
        self._queue = RequestQueue(settings)
        self._autosave = Autosave(self.slot, self._queue, settings, tasks)
        self._history = History()
        self._resuming: asyncio.Task[None] | None = None
        self._waking_cells: set[Cell] = set()
        self._draining = False

    @property
    def sandbox_id(self) -> str | None:
        return self.slot.kernel.id if self.slot.kernel else None

    @property
    def closed(self) -> Closed | None:
        return self.lifecycle.closed

    @property
    def running(self) -> Cell | None:
        """The caller's cell that has the turn."""
        cell = self._queue.current
        return cell if cell and not cell.quiet else None

    def check_open(self) -> None:
        check_process(self._pid)
        self.lifecycle.check_open()
        if self._draining:
            raise pool_closed()

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """Around each call. It holds off the idle timeout, and calls off a suspension."""
        self.check_open()
        check_loop(self._loop)
        self._stay_awake()
        return self.expiry.held()

    # Requests

    def cell(self, arguments: CellArguments) -> Cell:
        return Cell(
            Message.execute(arguments.code, structured=arguments.structured),
            self.settings.timeout if arguments.timeout is None else arguments.timeout,
            on_timeout=self.settings.on_timeout,
        )

    def start(self, cell: CellArguments, sink: OutputSink | None) -> Running[Result]:
        return self.submit(self.cell(cell), sink)

    def submit(self, cell: Cell, sink: OutputSink | None = None) -> Running[Result]:
        """The one way to a kernel: every request has its turn, deadline, caps and replacement."""
        self.check_open()
        cell.on_output = sink
        task = self._tasks.spawn(self._perform(cell), awaited=True)
        return Running(task, lambda: cell.abandon(self.slot.losses))

    async def request(self, cell: Cell, sink: OutputSink | None = None) -> Result:
        return await self.submit(cell, sink).result()

    async def _perform(self, cell: Cell) -> Result:
        with self.in_use():
            async with self._queue.turn(cell):
                self.check_open()
                await self.resume(cell)
                result = await cell.run(self.slot, self.settings)
                if cell.is_code and cell.reply is not None:
                    self._autosave.cell_finished()
        if self.lifecycle.state is State.REPLACING and self.slot.recovers and not self._draining:
            self.slot.replacement()
        if cell.is_code and not self.lifecycle.asleep:
            self._history.add(str(cell.request.content.get("code")), result, cell.output_size)
            self._owner.cell_ended(self, result)
        return result

    async def interrupt(self) -> None:
        with self.in_use():
            for cell in filter(None, (self.running, *self._waking_cells)):
                cell.halt()

    async def kernel(self) -> Kernel:
        """The kernel, after waking and a replacement if they are due."""
        await self.resume()
        return await self.slot.live()

    async def variables(self) -> list[Variable]:
        request = Message("kernelpool_request", {"op": "variables"})
        seconds = self.settings.control_timeout
        for _ in range(2):  # if the kernel dies, its replacement answers
            result = await self.request(cell := Cell(request, seconds, quiet=True))
            if result.status == "timeout":
                raise TimeoutError(errno.ETIMEDOUT, f"The kernel gave no answer in {seconds:g} s")
            if cell.reply is not None:
                rows: Any = cell.reply.get("rows")
                return [
                    Variable(*(one_line(str(text), 120) for text in row))
                    for row in (rows[:1000] if isinstance(rows, list) else ())
                    if isinstance(row, list) and len(row) == 3
                ]
        raise OSError(errno.EIO, f"The kernel died instead of answering. {result.notice}")

    async def memory(self) -> int | None:
        """The bytes that the sandbox says it holds, if it says so at once. This is not a use."""
        if not (kernel := self.slot.kernel):
            return None
        answer = kernel.call("memory")
        frame = answer.result() if await settled(answer, 1) else None
        held = frame.meta.get("held") if frame else None
        return held if type(held) is int and 0 < held <= self.settings.limits.memory else None

    async def notebook(self) -> NotebookNode:
        with self.in_use():
            await self.resume()
            return self._history.notebook()

    # The whole state

    async def reset(self) -> None:
        with self.in_use():
            async with self._queue.turn():
                await self.resume()
                self.check_open()
                self.lifecycle.fire(Trigger.NEEDS_SANDBOX)
                self.slot.clear("reset")
                await self.slot.live()

    async def checkpoint(self) -> Checkpoint:
        with self.in_use():
            async with self._queue.turn():
                await self.kernel()
                try:
                    return Checkpoint(await self._capture(insist=False))
                except VariablesError as error:
                    self.check_open()
                    raise LimitExceeded(
                        f"The variables could not be saved, because {error}. "
                        "Delete the large ones, or raise the limits."
                    ) from None

    async def fork(self, key: str | None) -> LocalSession:
        return await self._owner.lease(key, state_of(await self.checkpoint()))

    def inherit(self, state: SavedState) -> None:
        self._history = History(state.history)
        self.slot.inherit(state)

    async def _capture(self, *, insist: bool, born: float | None = None) -> SavedState:
        base = SavedState(self._owner.image, history=list(self._history.cells), born=born)
        return await self._autosave.capture(base, insist=insist)

    # The lifecycle

    async def suspend(self, *, insist: bool) -> None:
        """Save it to the store, and give up its sandbox and slot. The pool runs one at a time.

        A call that comes meanwhile keeps it awake. So does an error, and so do variables that
        cannot be saved, unless the pool must `insist`.
        """
        assert self._record
        if self.closed or self.lifecycle.asleep or (self.expiry.calls and not self._draining):
            return
        async with self._queue.turn():
            await self.slot.live()
            self.lifecycle.fire(Trigger.SUSPEND)
            try:
                state = await self._capture(insist=insist, born=self.expiry.born)
                self.lifecycle.check_open()
                await self._record.save(state)
            except BaseException:
                self._stay_awake()
                raise
        if self.expiry.calls and not self._draining:
            self._stay_awake()
        if self.lifecycle.state is not State.SUSPENDING:
            if not self.closed:
                self._record.mark_awake()
            return
        self.lifecycle.fire(Trigger.SAVED)
        self.expiry.cancel()
        self.slot.clear("asleep")
        self._history = History()
        self._owner.release_slot(self, "asleep")

    def _stay_awake(self) -> None:
        if self.lifecycle.state is State.SUSPENDING:
            self.lifecycle.fire(Trigger.HAS_SANDBOX if self.slot.is_live else Trigger.NEEDS_SANDBOX)

    async def resume(self, cell: Cell | None = None) -> None:
        """If it is asleep, load it and wait for a slot. Halting `cell` ends the wait."""
        if self.lifecycle.state is State.SUSPENDED and not (cell and cell.halted):
            self.lifecycle.fire(Trigger.RESUME)
            self._resuming = self._tasks.spawn(self._resume(), awaited=True)
        if self.lifecycle.state is State.RESUMING and self._resuming:
            waiter = cell or self.cell(CellArguments(""))
            self._waking_cells.update([cell] if cell and not cell.quiet else ())
            try:
                await waiter.wait_for(self._resuming)
            finally:
                self._waking_cells.discard(waiter)
        self.lifecycle.check_open()

    async def _resume(self) -> None:
        assert self._record
        try:
            state = await self._record.load()
            await self._owner.acquire_slot(self)
        except BaseException:
            if not self.closed:
                self.lifecycle.fire(Trigger.RESUME_FAILED)
            raise
        self.lifecycle.fire(Trigger.LOADED)
        self._record.mark_awake()
        age = time.time() - (state.born or math.inf) if state else 0
        if state and age < (self.settings.max_lifetime or math.inf):
            self.inherit(state)
            self.expiry.start(state.born)
        else:
            self._record.delete()
            self.slot.losses.add(Loss(Ended("stored_lifetime" if state else "dropped")))
            self.expiry.start(time.time())

    def drain(self) -> None:
        """Interrupt the running cell, and refuse every call from now on: the pool is closing."""
        self._draining = True
        if self.running:
            self.running.halt()

    async def close(self) -> None:
        if os.getpid() == self._pid and not self.closed:
            check_loop(self._loop)
            if deletion := self.end("closed"):
                await asyncio.shield(deletion)

    def _on_expiry(self, reason: str) -> None:
        if reason == "idle":
            self._owner.session_idle(self)
        else:
            self.end(reason)

    def end(self, reason: str = "closed") -> asyncio.Task[None] | None:
        """Close it at once. Returns the deletion of its stored state, if there is one."""
        if self.closed:
            return None
        self.lifecycle.close(closed := Closed(notices.ending(reason, self.settings), reason))
        if self._resuming:
            self._resuming.cancel()
        self.expiry.cancel()
        self.slot.clear(reason)
        self._owner.session_closed(self, closed)
        for callback in self.on_close:
            callback()
        return self._record.delete() if self._record and reason != "pool_closed" else None
