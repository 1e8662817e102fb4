"""The handle on one lease."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import inspect
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

from ..config import Settings, check_callback, check_code, check_key, check_seconds
from ..errors import Closed, LimitExceeded
from ..kernel import Message
from ..records import Variable
from ..result import Output, Result
from ..tasks import Tasks, check_loop, settled
from ..text import one_line
from .capture import capture
from .cell import Cell
from .checkpoint import Checkpoint, State
from .expiry import Expiry
from .files import AsyncFiles
from .history import History
from .seat import Seat, Supply
from .turns import Turns
from .variables import NotMoved

if TYPE_CHECKING:
    from nbformat import NotebookNode

OnOutput = Callable[[Output], object]

FORKED = "A pool belongs to the process that opened it, and this is a fork. Open a pool here."


class Landlord(Protocol):
    """What a session needs of its pool."""

    image: str

    async def lease(self, key: str | None, restore: State | None = None) -> AsyncSession: ...

    def cell_ended(self, session: AsyncSession, result: Result) -> None: ...

    def lease_idle(self, session: AsyncSession) -> None:
        """End it, or put it to sleep."""

    def lease_ended(self, session: AsyncSession, closed: Closed) -> asyncio.Task[None] | None:
        """Returns the deletion of what the store held of it, if there is a store."""


class AsyncSession:
    """One conversation's kernel and files. Get one from `AsyncPool.lease`."""

    def __init__(
        self, key: str | None, settings: Settings, supply: Supply, tasks: Tasks, landlord: Landlord
    ) -> None:
        self._key = key
        self._settings = settings
        self._tasks = tasks
        self._landlord = landlord
        self._pid = os.getpid()
        self._loop = asyncio.get_running_loop()
        self._seat = Seat(settings, supply, tasks)
        self._turns = Turns(self._seat, settings, tasks)
        self._history = History()
        self._expiry = Expiry(settings, self._on_expiry)
        self._closed: Closed | None = None
        self._files = AsyncFiles(self._seat, settings, self._in_use)

    def __repr__(self) -> str:
        return f"<session key={self._key!r} {'closed' if self._closed else self.sandbox_id}>"

    @property
    def key(self) -> str | None:
        return self._key

    @property
    def sandbox_id(self) -> str | None:
        """The backend's id of the current sandbox, or None between two and after the end."""
        kernel = self._seat.kernel
        return kernel.id if kernel else None

    @property
    def files(self) -> AsyncFiles:
        return self._files

    async def __aenter__(self) -> AsyncSession:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self._key is None:
            await self.close()

    async def run(
        self, code: str, *, timeout: float | None = None, on_output: OnOutput | None = None
    ) -> Result:
        """Run a cell, after the ones before it. `on_output` may be a coroutine function."""
        if on_output is None:
            return await self._request(self._cell(code, timeout))
        # Outputs wait here, bounded by the caps, so a slow callback delays no deadline.
        outputs: asyncio.Queue[Output | None] = asyncio.Queue()
        cell = self._cell(code, timeout, on_output, outputs.put_nowait)
        running = self._submit(cell)
        running.add_done_callback(lambda _: outputs.put_nowait(None))
        with self._attending(cell):
            while output := await outputs.get():
                if inspect.isawaitable(pending := on_output(output)):
                    await pending
            return running.result()

    async def interrupt(self) -> None:
        """Stop the running cell, if there is one. It gets SIGINT, and is killed if it goes on."""
        with self._in_use():
            if self._turns.current and not self._turns.current.quiet:
                self._turns.current.halt()

    async def reset(self) -> None:
        """Go on in a fresh, empty sandbox, once the cells before this call have ended."""
        with self._in_use():
            async with self._turns.take():
                self._check_open()
                if self._seat.wake:
                    await self._seat.live()
                self._seat.clear("reset")
                await self._seat.live()

    async def variables(self) -> list[Variable]:
        """The names that cells have bound, at most 1,000, each with a short summary."""
        rows = (await self._operate("variables", self._settings.control_timeout)).get("rows")
        return [
            Variable(*(one_line(str(text), 120) for text in row))
            for row in (rows[:1000] if isinstance(rows, list) else ())
            if isinstance(row, list) and len(row) == 3
        ]

    async def checkpoint(self) -> Checkpoint:
        """The variables and the files as they are now, once the cells before this have ended."""
        with self._in_use():
            async with self._turns.take():
                try:
                    return Checkpoint(await self._capture(insist=False))
                except NotMoved as why:
                    self._check_open()
                    raise LimitExceeded(
                        f"The variables could not be saved, because {why}. "
                        "Delete the large ones, or raise the limits."
                    ) from None

    async def fork(self, key: str | None = None) -> AsyncSession:
        """A new lease that starts with a copy of this one's variables and files."""
        return await self._fork(None if key is None else check_key(key))

    async def notebook(self) -> NotebookNode:
        """The conversation's latest cells, failures included. `nbformat.write` saves it."""
        with self._in_use():
            if self._seat.wake:
                await self._seat.live()
            return self._history.notebook()

    async def close(self) -> None:
        """End the lease, and delete any stored state. The sandbox goes in the background."""
        if os.getpid() == self._pid and not self._closed:
            check_loop(self._loop)
            if deletion := self._end("closed"):
                await asyncio.shield(deletion)

    # The rest is for the pool, the blocking face and the adapters.

    def _cell(
        self,
        code: str,
        timeout: float | None,
        callback: object = None,
        on_output: Callable[[Output], None] | None = None,
    ) -> Cell:
        check_callback(callback)
        return Cell(
            Message.execute(check_code(code)),
            self._settings.timeout if timeout is None else check_seconds("timeout", timeout),
            on_output=on_output,
            on_timeout=self._settings.on_timeout,
        )

    async def _request(self, cell: Cell) -> Result:
        """The one way to a kernel: every request has its turn, deadline, caps and replacement."""
        running = self._submit(cell)
        with self._attending(cell):
            return await asyncio.shield(running)

    def _listen(self, listener: Callable[[Message], None]) -> None:
        """From now on, output between cells goes to `listener`, which is called on the loop."""
        self._seat.listen(listener)

    def _send_input(self, text: str) -> None:
        """Answer the running cell's `input_request`."""
        if self._seat.kernel:
            self._seat.kernel.send_input(text)

    def _send_sigint(self) -> None:
        """Interrupt as a notebook does: a cell that goes on is left to its deadline."""
        if self._seat.kernel and self._turns.current and not self._turns.current.quiet:
            self._seat.kernel.interrupt()

    async def _memory(self) -> int | None:
        """The bytes that the sandbox says it holds, if it says so at once. This is not a use."""
        if not (kernel := self._seat.kernel):
            return None
        answer = kernel.call("memory")
        frame = answer.result() if await settled(answer, 1) else None
        held = frame.meta.get("held") if frame else None
        return held if type(held) is int and 0 < held <= self._settings.limits.memory else None

    def _submit(self, cell: Cell) -> asyncio.Task[Result]:
        self._check_open()
        return self._tasks.spawn(self._perform(cell))

    async def _perform(self, cell: Cell) -> Result:
        with self._in_use():
            result = await self._turns.perform(cell)
        if not (self._seat.kernel or self._closed) and self._seat.carry_files:
            self._seat.renew()
        if cell.is_code:
            self._history.add(str(cell.request.content.get("code")), result, cell.output_size)
            self._landlord.cell_ended(self, result)
        return result

    async def _capture(self, *, insist: bool) -> State:
        """The caller has the turn."""
        await self._seat.live()  # which wakes the history too
        base = State(self._landlord.image, history=list(self._history.cells))
        return await capture(base, self._seat, self._turns, self._settings, insist=insist)

    def _inherit(self, state: State) -> None:
        self._history = History(state.history)
        self._seat.inherit(state)

    async def _fork(self, key: str | None) -> AsyncSession:
        return await self._landlord.lease(key, (await self.checkpoint())._state)

    @contextlib.contextmanager
    def _attending(self, cell: Cell) -> Iterator[None]:
        try:
            yield
        except BaseException:
            cell.abandon(self._seat)
            raise

    async def _operate(self, op: str, seconds: float, **arguments: object) -> dict[str, Any]:
        """Run one of the guest's `operations` in the kernel."""
        request = Message("kernelpool_request", {"op": op} | arguments)
        for _ in range(2):  # if the kernel dies, its replacement answers
            cell = Cell(request, seconds, quiet=True)
            result = await self._request(cell)
            if result.status == "timeout":
                raise TimeoutError(errno.ETIMEDOUT, f"The kernel gave no answer in {seconds:g} s")
            if cell.reply is not None:
                return cell.reply
        raise OSError(errno.EIO, f"The kernel died instead of answering. {result.notice}")

    def _check_open(self) -> None:
        if os.getpid() != self._pid:
            raise Closed(FORKED, "forked")
        if self._closed:
            raise Closed(str(self._closed), self._closed.reason)

    def _in_use(self) -> contextlib.AbstractContextManager[None]:
        self._check_open()
        check_loop(self._loop)
        return self._expiry.held()

    def _on_expiry(self, reason: str) -> None:
        if reason == "idle":
            self._landlord.lease_idle(self)
        else:
            self._end(reason)

    def _end(self, reason: str) -> asyncio.Task[None] | None:
        if self._closed:
            return None
        settings = self._settings
        story = {
            "closed": "The session was closed.",
            "idle": f"The session ended after {settings.idle_timeout or 0:g} s without use.",
            "lifetime": f"The session reached its {settings.max_lifetime or 0:g} s lifetime.",
            "pool_closed": "The pool was closed.",
        }
        self._closed = Closed(story[reason], reason)
        self._expiry.cancel()
        self._seat.close(self._closed)
        return self._landlord.lease_ended(self, self._closed)
