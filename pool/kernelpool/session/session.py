"""A session in this process. The public classes and the service's frontends are built on it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from ..arguments import CellArguments, CommandArguments, ContextArguments, LeaseArguments
from ..config import Settings
from ..errors import Closed, LimitExceeded, StoreError, check_process, pool_closed
from ..groups import DEFAULT_PROFILE, Group
from ..kernel import Kernel, Message
from ..kernel.transfer import Transfer
from ..records import ContextInfo, Variable
from ..relay import OutputSink, Running, Start
from ..result import Result
from ..tasks import Tasks, check_loop, log, settled
from . import notices
from .execution import inspection
from .execution.cell import Cell
from .execution.contexts import Contexts
from .execution.process import LocalProcess
from .execution.processes import Processes
from .execution.queue import RequestQueue
from .execution.spans import traced
from .expiry import Expiry
from .history import History, for_notebook
from .jobs import Jobs, LocalJob
from .lifecycle import Lifecycle, State, Trigger
from .losses import Beside, Ended, Loss
from .recovery.autosave import Autosave
from .recovery.capture import Capture, Purpose
from .recovery.carryover import SandboxSource
from .recovery.checkpoint import Checkpoint, SavedState
from .recovery.persistence import Persistence
from .recovery.record import SessionRecord, StoredView
from .recovery.replacement import SandboxSlot
from .recovery.variables import VariablesError
from .workspace.files import AsyncFiles
from .workspace.local import LocalWorkspace

if TYPE_CHECKING:
    from nbformat import NotebookNode


class SessionSource(SandboxSource, Protocol):
    """The sandboxes of one lease."""

    settings: Settings  # those of its profile
    image: str
    group: Group


class SessionOwner(Protocol):
    """What a session needs of its pool."""

    async def lease(
        self, key: str | None, restore: SavedState | None, arguments: LeaseArguments, group: Group
    ) -> LocalSession: ...

    async def acquire_slot(self, session: LocalSession) -> None: ...

    def release_slot(self, session: LocalSession, reason: str) -> None: ...

    def cell_ended(self, session: LocalSession, result: Result) -> None: ...

    def session_idle(self, session: LocalSession) -> None:
        """End it, or suspend it."""

    def session_closed(self, session: LocalSession, closed: Closed) -> None: ...


def _for_another(state: SavedState) -> SavedState:
    return replace(state, born=None, new=False, arguments=LeaseArguments())


class LocalSession:
    def __init__(
        self,
        key: str | None,
        arguments: LeaseArguments,
        source: SessionSource,
        tasks: Tasks,
        owner: SessionOwner,
        record: SessionRecord | None = None,
        stored_id: str | None = None,
        tag: str = "",
    ) -> None:
        """With a `stored_id` it is the handle on a session that sleeps in the store. Otherwise its
        id begins with `tag`."""
        self.key = key
        self.id = stored_id or f"{tag}{secrets.token_hex(8)}"[:16]  # a key's next has another
        self.arguments = arguments
        self.source = source
        self.settings = settings = source.settings
        self.lifecycle = Lifecycle(State.SUSPENDED if stored_id else State.REPLACING)
        self.slot = SandboxSlot(self.lifecycle, settings, source, tasks)
        self.expiry = Expiry(settings, self._on_expiry)
        self.workspace = LocalWorkspace(settings, self)
        self.files = AsyncFiles(self.workspace)
        self.on_close: list[Callable[[], object]] = []
        self.sleeps = key is not None  # when it is idle or room is short, if there is a store
        self._tasks = tasks
        self._owner = owner
        self._pid = os.getpid()
        self._loop = asyncio.get_running_loop()
        self._queue = RequestQueue(settings)
        self._capture = Capture(self.slot, self._queue, self._base_state, settings, tasks)
        self._saving = asyncio.Lock()
        self._store = None
        if record:
            self._store = Persistence(
                record, self.id, self.lifecycle, self._capture, self._saving, settings, self.end
            )
        write = self._store.save if self._store else None
        self._autosave = Autosave(
            self.slot, self._queue, self._capture, self._saving, write, settings, tasks
        )
        self.slot.on_salvage = self._autosave.changed
        self.processes = Processes(self, tasks)
        self.contexts = Contexts(self.slot, settings, tasks)
        self.slot.beside = lambda: Beside(self.contexts.at_risk(), self.processes.at_risk())
        self._history = History()
        self._jobs = Jobs(tasks, self.expiry.held, self._store)
        self._resuming: asyncio.Task[None] | None = None
        self._wiping: asyncio.Task[None] | None = None
        self._waking_cells: set[Cell] = set()

    @property
    def profile(self) -> str:
        return self.arguments.profile or DEFAULT_PROFILE

    @property
    def env(self) -> Mapping[str, str]:
        return self.arguments.env or {}

    @property
    def metadata(self) -> Mapping[str, str]:
        return self.arguments.metadata or {}

    @property
    def group(self) -> Group:
        return self.source.group

    @property
    def sandbox_id(self) -> str | None:
        return self.slot.kernel.id if self.slot.kernel else None

    @property
    def timeout(self) -> float:
        """Of a call that names none."""
        return self.group.cap_timeout(self.settings.timeout)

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
        if self.slot.draining:
            raise pool_closed()
        if self._store:
            self._store.check()

    def checked(self, result: Result) -> Result:
        return self._store.checked(result) if self._store else result

    def in_use(self) -> contextlib.AbstractContextManager[None]:
        """Around each call. It holds off the idle timeout, and calls off a suspension."""
        self.check_open()
        check_loop(self._loop)
        self._stay_awake()
        return self.expiry.held()

    # Requests

    def cell(self, arguments: CellArguments) -> Cell:
        return Cell(
            Message.execute(arguments.code, structured=arguments.structured, env=arguments.env),
            self.timeout if arguments.timeout is None else arguments.timeout,
            on_timeout=arguments.on_timeout or self.settings.on_timeout,
            language=arguments.language,
            context=arguments.context,
        )

    def start(self, cell: CellArguments, sink: OutputSink | None) -> Running[Result]:
        return self.submit(self.cell(cell), sink)

    def submit(self, cell: Cell, sink: OutputSink | None = None) -> Running[Result]:
        """The one way to a kernel: every request has its turn, deadline, caps and replacement."""
        self.check_open()
        cell.on_output = sink
        perform = self._perform_beside if cell.language or cell.context else self._perform
        work = traced(perform, cell, lease=self.id, profile=self.profile)
        task = self._tasks.spawn(work, awaited=True)

        def abandon() -> None:
            cell.abandon(self.slot)
            # It need not wait for its turn to do nothing.
            if not cell.kernel and cell not in (self._queue.current, *self.contexts.running):
                task.cancel()

        return Running(task, abandon)

    async def request(self, cell: Cell, sink: OutputSink | None = None) -> Result:
        return await self.submit(cell, sink).result()

    async def _perform(self, cell: Cell) -> Result:
        with self.in_use():
            async with self._queue.turn(cell):
                self.check_open()
                await self.resume(cell)
                result = await cell.run(self.slot, self.settings)
                if cell.is_code and not self.lifecycle.asleep:
                    code = str(cell.request.content.get("code"))
                    self._history.add(code, result, cell.output_size)
                    self._owner.cell_ended(self, result)
                if cell.is_code and cell.reply is not None:
                    self._autosave.cell_finished()
                elif cell.is_code:
                    self._autosave.changed()
        self.slot.replace_ahead()
        return self.checked(result)

    async def _perform_beside(self, cell: Cell) -> Result:
        with self.in_use():
            await self.resume(cell)
            if self.lifecycle.asleep:  # it was halted as the session woke
                return await cell.run(self.slot, self.settings)
            result = await self.contexts.run(cell, self.check_open)
            if cell.is_code:
                code = str(cell.request.content.get("code"))
                kernel = cell.language or f"context {cell.context}"
                self._record(for_notebook(code, kernel), result, cell.output_size)
            return self.checked(result)

    def _record(self, code: str, result: Result, output_size: int) -> None:
        """For what has run beside the main kernel."""
        if not self.lifecycle.asleep:
            self._history.add(code, result, output_size)
            self._owner.cell_ended(self, result)
            self._autosave.changed()

    async def interrupt(self) -> None:
        with self.in_use():
            for cell in filter(None, (self.running, *self.contexts.running, *self._waking_cells)):
                cell.halt()

    async def kernel(self) -> Kernel:
        """The kernel, after waking and a replacement if they are due."""
        await self.resume()
        return await self.slot.live()

    async def variables(self) -> list[Variable]:
        return await inspection.variables(self.request, self.settings.control_timeout)

    async def memory(self) -> int | None:
        """This is not a use."""
        return await inspection.memory(self.slot.kernel) if self.slot.kernel else None

    async def notebook(self) -> NotebookNode:
        with self.in_use():
            if stored := await self.stored():
                return History(stored.state.history).notebook()
            await self.resume()
            return self._history.notebook()

    # Commands

    def execute(self, command: CommandArguments, sink: OutputSink | None) -> Running[Result]:
        self.check_open()
        return self.processes.execute(command, sink)

    async def spawn(self, command: CommandArguments) -> LocalProcess:
        return await self.processes.start(command, background=True)

    async def list_processes(self) -> list[LocalProcess]:
        with self.in_use():
            return self.processes.list()

    def command_progressed(self, process: LocalProcess) -> None:
        if result := process.result:
            size = 2 * (len(result.stdout) + len(result.stderr))
            where = "the background" if process.background else "bash"
            self._record(for_notebook(process.command, where), result, size)
        else:
            self._autosave.changed()

    # Further kernels

    async def create_context(self, arguments: ContextArguments) -> ContextInfo:
        async with self._changing_contexts():
            return await self.contexts.create(arguments)

    async def restart_context(self, id: str) -> None:
        async with self._changing_contexts():
            await self.contexts.get(id).restart()

    async def close_context(self, id: str) -> None:
        async with self._changing_contexts():
            await self.contexts.close(id)

    async def list_contexts(self) -> list[ContextInfo]:
        with self.in_use():
            await self.resume()
            return self.contexts.list()

    async def languages(self) -> list[str]:
        with self.in_use():
            await self.resume()
            return await self.contexts.languages()

    @contextlib.asynccontextmanager
    async def _changing_contexts(self) -> AsyncIterator[None]:
        with self.in_use():
            await self.resume()
            yield
            self._autosave.changed()

    # Jobs

    async def submit_job(self, cell: CellArguments, key: str | None) -> LocalJob:
        return await self.submit_call(lambda sink: self.start(cell, sink), cell, key)

    async def submit_call(self, start: Start[Result], request: object, key: str | None) -> LocalJob:
        with self.in_use():
            await self.resume()
            return await self._jobs.submit(start, request, key)

    async def job(self, id: str) -> LocalJob:
        with self.in_use(), self._unless_superseded():
            return await self._jobs.get(id)

    async def list_jobs(self) -> dict[str, bool]:
        with self.in_use(), self._unless_superseded():
            return await self._jobs.list()

    # For the workspace

    async def stored(self) -> StoredView | None:
        if not (self._store and self.lifecycle.state is State.SUSPENDED):
            return None
        with self._unless_superseded():
            return await self._store.browse()

    async def files_changed(self, transfer: Transfer, *, whole: bool) -> None:
        if whole:
            await self._autosave.files_changed(transfer)
        else:
            self._autosave.changed()

    def why_missing(self) -> str:
        lost = (loss for loss in self.slot.losses if loss.workspace == "lost")
        return " ".join(notices.loss(loss, self.settings, in_this_cell=True) for loss in lost)

    # The whole state

    async def reset(self) -> None:
        with self.in_use():
            async with self._queue.turn():
                await self.resume()
                # A task of its own: once the store's state is gone, so must the sandbox's be.
                self._wiping = wiping = self._tasks.spawn(self._wipe(), awaited=True)
                self._queue.continue_in_background(None, wiping)
                await asyncio.shield(wiping)
                await self.slot.live()

    async def _wipe(self) -> None:
        async with self._saving:
            if self._store:
                empty = replace(self._base_state(), contexts=self.contexts.saved(empty=True))
                try:
                    await self._store.save(empty, or_clear=True)
                except StoreError:
                    self._autosave.changed()  # the empty state may be written after all
                    raise
            self.lifecycle.check_open()
            self.contexts.forget_variables()
            self.lifecycle.fire(Trigger.NEEDS_SANDBOX)
            self._clear("reset")

    def _clear(self, reason: str) -> None:
        self._autosave.stop()
        self._capture.forget_files()
        self.slot.clear(reason)

    async def checkpoint(self) -> Checkpoint:
        async with self._captured("checkpoint") as state:
            return Checkpoint(state)

    async def stored_checkpoint(self) -> Checkpoint | None:
        """That of a sleeping session, which stays asleep. None if it has to be woken for one."""
        with self.in_use(), self._unless_superseded():
            if not (self._store and self.lifecycle.state is State.SUSPENDED):
                return None
            state = await self._store.copy()
            return Checkpoint(_for_another(state)) if state else None

    async def set_metadata(self, metadata: Mapping[str, str]) -> None:
        """It is in the store when this returns. A session that sleeps stays asleep."""
        with self.in_use(), self._unless_superseded():
            earlier, wanted = self.arguments, replace(self.arguments, metadata=metadata)
            self.arguments = wanted  # or a save that comes next would undo it
            try:
                if self._store:
                    await self._store.amend(wanted)
            except BaseException:
                self.arguments = earlier
                raise
            self.arguments = wanted  # a read that came first may have undone it

    async def fork(self, key: str | None) -> LocalSession:
        async with contextlib.AsyncExitStack() as turn:
            state = await turn.enter_async_context(self._captured("fork"))
            if not self.settings.limits.disk:  # else the fork reads the files from this sandbox
                await turn.aclose()
            return await self._owner.lease(key, state, LeaseArguments(self.profile), self.group)

    @contextlib.asynccontextmanager
    async def _captured(self, purpose: Purpose) -> AsyncIterator[SavedState]:
        """The state as it is now. No cell runs until the block ends."""
        with self.in_use():
            async with self._queue.turn():
                await self.kernel()
                try:
                    state = await self._capture.now(purpose)
                except VariablesError as error:
                    self.check_open()
                    raise LimitExceeded(
                        f"The variables could not be saved, because {error}. "
                        "Delete the large ones, or raise the limits."
                    ) from None
                self._autosave.report_failures(saved=state.variables)
                yield _for_another(state)

    def _inherit(self, state: SavedState) -> None:
        self._history = History(state.history)
        self.slot.inherit(state)
        self.contexts.inherit(state.contexts)

    def _base_state(self) -> SavedState:
        history, born = list(self._history.cells), self.expiry.born
        return SavedState(
            self.source.image,
            history=history,
            born=born,
            new=self.slot.is_new,
            arguments=self.arguments,
            contexts=self.contexts.saved(),
        )

    # The lifecycle

    async def begin(self, restore: SavedState | None, ended: str | None) -> None:
        """Get the first sandbox. `ended` is why the key's last session did, if the pool knows."""
        if self._store:
            ended = (await self._store.acquire()).tombstone or ended
        if restore:
            self._inherit(restore)
            await self.slot.live()
        else:
            self._begin_empty(ended)
            self.slot.attach(await self.source.take())
        self.expiry.born = time.time()
        try:
            if restore:
                await self._autosave.restored()
            if self._store:
                await self._store.save(self._capture.held())
        except (StoreError, OSError) as error:  # the key is marked, so a loss will be reported
            log.warning("a new session could not be saved: %s", error)
            self._autosave.changed()
        if self._store:
            self._store.watch()

    def _begin_empty(self, ended: str | None) -> None:
        self.slot.is_new = True
        self.contexts.inherit(())
        if ended:
            self.slot.losses.add(Loss(Ended(ended)))

    async def suspend(self, *, insist: bool) -> None:
        """Save it to the store, and give up its sandbox and slot. The pool runs one at a time.

        A call that comes meanwhile keeps it awake. So does an error, and so do variables that
        cannot be saved, unless the pool must `insist`.
        """
        assert self._store
        last = self.slot.draining
        if last:
            await self.expiry.until_unused()  # so that a file call is saved, or was refused
        if self.closed or self.lifecycle.asleep or self.expiry.calls:
            return
        self.lifecycle.fire(Trigger.SUSPEND)
        try:
            if not last:
                await self._jobs.flush()
            async with self._queue.turn():
                status = await self._store.save_to_sleep(
                    insist or last, last, lambda: last or self.lifecycle.state is State.SUSPENDING
                )
        except BaseException:
            self._stay_awake()
            if last and not self.closed:
                self._store.release("unsaved")
            raise
        if last and self.lifecycle.state in (State.ACTIVE, State.REPLACING):
            self.lifecycle.fire(Trigger.SUSPEND)  # its sandbox ended meanwhile
        if self.lifecycle.state is State.SUSPENDING:
            self.lifecycle.fire(Trigger.SAVED)
            self.expiry.cancel()
            self._clear("asleep")
            self._history = History()
            self._jobs.unload()
            self._store.release(status)
            self._owner.release_slot(self, "asleep")

    def _stay_awake(self) -> None:
        if self.lifecycle.state is State.SUSPENDING:
            self.lifecycle.fire(Trigger.HAS_SANDBOX if self.slot.is_live else Trigger.NEEDS_SANDBOX)

    async def resume(self, cell: Cell | None = None) -> None:
        """If it is asleep, load it and wait for a slot. Halting `cell` ends the wait."""
        if self._wiping:  # it outlasts a reset that was cancelled, and would undo the caller's work
            await settled(self._wiping, None)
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
        assert self._store
        try:
            with self._unless_superseded():
                stored = await self._store.acquire()
            await self._owner.acquire_slot(self)
        except BaseException:
            if not self.closed:
                self._store.release(None)
                self.lifecycle.fire(Trigger.RESUME_FAILED)
            raise
        self.lifecycle.fire(Trigger.LOADED)
        self._store.watch()
        state, ended = stored.outcome(self.settings)
        if state and not ended:
            self._inherit(state)
            self._capture.adopt_stored_files()
            self.slot.is_new = state.new
        else:
            self._history = History(state.history if state else None)
            self._begin_empty(ended)
        self.expiry.start(state.born if state and state.born else time.time())
        if not state:
            self._tasks.spawn(self._store.save_fresh_start())

    @contextlib.contextmanager
    def _unless_superseded(self) -> Iterator[None]:
        try:
            yield
        except Closed as closed:
            self.end(closed.reason)
            raise

    def drain(self) -> None:
        """Interrupt the running cell, and refuse every call from now on: the pool is closing."""
        self.slot.draining = True
        self.slot.cancel_replacement()
        self.processes.halt_all()
        for cell in filter(None, (self.running, *self.contexts.running)):
            cell.shutting_down = True
            cell.halt()

    async def close(self) -> None:
        """If its stored state cannot be deleted this raises, and the session goes on."""
        if os.getpid() != self._pid or self.closed:
            return
        check_loop(self._loop)
        if self._store:
            await asyncio.shield(self._tasks.spawn(self._delete(self._store), awaited=True))
        self.end()

    async def _delete(self, store: Persistence) -> None:
        with contextlib.suppress(Closed), self._unless_superseded():
            await store.delete()
            self.end()

    def _on_expiry(self, reason: str) -> None:
        if reason == "idle":
            self._owner.session_idle(self)
        else:
            self.end(reason)

    def end(self, reason: str = "closed") -> None:
        """Close it at once."""
        if self.closed:
            return
        asleep = self.lifecycle.asleep
        self.lifecycle.close(closed := Closed(notices.ending(reason, self.settings), reason))
        if self._resuming and self._resuming is not asyncio.current_task():
            self._resuming.cancel()
        self.expiry.cancel()
        self._clear(reason)
        if self._store:
            self._store.session_ended(reason, asleep=asleep)
        self._owner.session_closed(self, closed)
        for callback in self.on_close:
            callback()
