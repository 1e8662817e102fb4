"""AsyncSession."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ..arguments import CellArguments, CommandArguments, CommandLine, ContextArguments, Folder
from ..config import check_idempotency_key, check_key
from ..records import Variable
from ..relay import OnOutput, relay
from ..result import Result
from ..session import Checkpoint
from ..session.workspace.files import AsyncFiles
from .context import AsyncContext
from .job import AsyncJob
from .process import AsyncProcess
from .protocols import SessionCore

if TYPE_CHECKING:
    from nbformat import NotebookNode


class SessionBase:
    def __init__(self, core: SessionCore) -> None:
        self._core = core

    def __repr__(self) -> str:
        return f"<session key={self.key!r} {'closed' if self._core.closed else self.sandbox_id}>"

    @property
    def key(self) -> str | None:
        """The key that it was leased with, if any."""
        return self._core.key

    @property
    def profile(self) -> str:
        """The name of its profile: "default" for the pool's own settings."""
        return self._core.profile

    @property
    def metadata(self) -> dict[str, str]:
        """A copy of the metadata that it was leased with."""
        return dict(self._core.metadata)

    @property
    def sandbox_id(self) -> str | None:
        """The backend's id of the current sandbox. None between two, asleep and after the end."""
        return self._core.sandbox_id


class AsyncSession(SessionBase):
    """One conversation's kernel and files. Get one from `AsyncPool.lease`.

    Leaving `async with` closes a session that has no key. Any call after the end raises Closed.
    """

    def __init__(self, core: SessionCore, wrap: Callable[[SessionCore], AsyncSession]) -> None:
        super().__init__(core)
        self._wrap = wrap

    @property
    def files(self) -> AsyncFiles:
        """Its /workspace: `write`, `read`, `upload`, `download`, `list` and `remove`."""
        return self._core.files

    async def __aenter__(self) -> AsyncSession:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if self.key is None:
            await self.close()

    async def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        structured: bool = False,
        language: str | None = None,
    ) -> Result:
        """Run a cell, after the ones before it. A cell that fails gives a Result too.

        `timeout` is in seconds, and replaces the pool's. `on_output` gets each output as it comes,
        and may be a coroutine function. Cancelling the call interrupts the cell. With
        `structured`, the result has the displayed tables and charts as data. With a `language`,
        such as "bash", it runs in that language's kernel, which is started on first use.
        """
        cell = CellArguments(code, timeout, structured, language)
        return await relay(lambda sink: self._core.start(cell, sink), on_output)

    async def submit(
        self,
        code: str,
        *,
        timeout: float | None = None,
        structured: bool = False,
        language: str | None = None,
        idempotency_key: str | None = None,
    ) -> AsyncJob:
        """Queue a cell as `run` does, and return at once. It belongs to the session.

        A later call with the same `idempotency_key` runs nothing, and gives the same job.
        """
        cell = CellArguments(code, timeout, structured, language)
        return AsyncJob(await self._core.submit_job(cell, check_idempotency_key(idempotency_key)))

    async def job(self, id: str) -> AsyncJob:
        """The job with this id, whoever submitted it. An unknown id raises LookupError."""
        return AsyncJob(await self._core.job(check_key(id, "A job's id")))

    async def jobs(self) -> list[str]:
        """The ids of the jobs that it remembers, the oldest first."""
        return list(await self._core.list_jobs())

    async def exec(
        self,
        command: CommandLine,
        *,
        stdin: bytes | str | None = None,
        cwd: Folder | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
    ) -> Result:
        """Run a line of bash, or a list of arguments, at once and beside any running cell.

        `cwd` is from /workspace, and `env` adds to the environment. At the `timeout`, or if the
        call is cancelled, the command and all its descendants are killed, and nothing else is.
        """
        arguments = CommandArguments(command, stdin, cwd, env, timeout)
        return await relay(lambda sink: self._core.execute(arguments, sink), on_output)

    async def spawn(
        self,
        command: CommandLine,
        *,
        stdin: bytes | str | None = None,
        cwd: Folder | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> AsyncProcess:
        """Start a command as `exec` does, and return at once. It has no timeout unless given one.

        With no `stdin`, its standard input stays open for `write`.
        """
        arguments = CommandArguments(command, stdin, cwd, env, timeout)
        return AsyncProcess(await self._core.spawn(arguments))

    async def processes(self) -> list[AsyncProcess]:
        """What `spawn` started: all that still run, and the latest 16 that have ended."""
        return list(map(AsyncProcess, await self._core.list_processes()))

    async def context(self, language: str = "python", *, cwd: Folder | None = None) -> AsyncContext:
        """Start a further kernel in this sandbox, with variables of its own."""
        arguments = ContextArguments(language, cwd)
        return AsyncContext(self._core, await self._core.create_context(arguments))

    async def contexts(self) -> list[AsyncContext]:
        """Its further kernels. One that `run` started has its language as its id."""
        return [AsyncContext(self._core, info) for info in await self._core.list_contexts()]

    async def languages(self) -> list[str]:
        """The languages that its image has a kernel for."""
        return await self._core.languages()

    async def interrupt(self) -> None:
        """Stop the running cell of each kernel. It gets SIGINT, and is killed if it goes on."""
        await self._core.interrupt()

    async def reset(self) -> None:
        """Go on in a fresh, empty sandbox, once the cells before this call have ended."""
        await self._core.reset()

    async def variables(self) -> list[Variable]:
        """The names that cells have bound, at most 1,000, each with a short summary."""
        return await self._core.variables()

    async def checkpoint(self) -> Checkpoint:
        """The variables and the files as they are now, once the cells before this have ended."""
        return await self._core.checkpoint()

    async def fork(self, key: str | None = None) -> AsyncSession:
        """A new session that starts with a copy of this one's variables and files.

        It has the same profile, and neither the lease's `env` nor its `metadata`.
        """
        return self._wrap(await self._core.fork(None if key is None else check_key(key)))

    async def notebook(self) -> NotebookNode:
        """The conversation's latest cells, failures included. `nbformat.write` saves it."""
        return await self._core.notebook()

    async def close(self) -> None:
        """End the lease, and delete any stored state. The sandbox goes in the background."""
        await self._core.close()
