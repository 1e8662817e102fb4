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
        """The backend's id of the current sandbox, or `None` while the session has none."""
        return self._core.sandbox_id


class AsyncSession(SessionBase):
    """The methods of `Session`, as coroutines. Get one from `AsyncPool.lease`.

    Leaving `async with` closes a session that has no key. Any call after the end raises `Closed`.
    """

    def __init__(self, core: SessionCore, wrap: Callable[[SessionCore], AsyncSession]) -> None:
        super().__init__(core)
        self._wrap = wrap

    @property
    def files(self) -> AsyncFiles:
        """The files in its `/workspace`."""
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
        """Run a cell, after the ones before it. A cell that fails gives a `Result` too.

        Ctrl-C, cancelling the call, or an `on_output` that raises interrupts the cell.

        Args:
            code: The source. If it has Markdown fences, only the code inside them runs.
            timeout: Seconds from the cell's start, in place of the pool's `timeout`.
            on_output: Gets each output as it comes, in nbformat's shape, on the caller's thread or
                task. With asyncio it may be a coroutine function.
            structured: Also return the displayed tables and charts as data.
            language: Run in this language's kernel, such as `"bash"`, which starts on first use.
                `"python"` is the main kernel.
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
        """Queue a cell as `run` does, and return a job at once.

        The job has the usual deadline, so give a long one its `timeout`. A later call with the
        same `idempotency_key` (1 to 256 printable ASCII characters) runs nothing, and returns the
        same job.
        """
        cell = CellArguments(code, timeout, structured, language)
        return AsyncJob(await self._core.submit_job(cell, check_idempotency_key(idempotency_key)))

    async def job(self, id: str) -> AsyncJob:
        """Return the job with this id, whoever submitted it, or raise `LookupError`."""
        return AsyncJob(await self._core.job(check_key(id, "A job's id")))

    async def jobs(self) -> list[str]:
        """List the ids of the jobs that the session remembers, the oldest first."""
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
        """Run a command at once, beside any running cell, and wait for its result.

        At the deadline, or if the call is cancelled, the command and all its descendants are
        killed, even those that called `setsid`. The session's variables are kept.

        Args:
            command: A line for `bash -c` (`sh -c` if the image has no bash), or a list of
                arguments, which no shell reads. Put users' text in a list.
            stdin: Its whole input, which is empty by default. There is no terminal.
            cwd: Relative to `/workspace`, or absolute. If it is no folder, `OSError` is raised.
            env: Added to the sandbox's environment, which has the pool's `env` and the proxy
                settings, but not what cells put in `os.environ`.
            timeout: Seconds, in place of the pool's `timeout`.
            on_output: Gets each piece of output as it comes.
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
        """Start a command as `exec` does, and return at once.

        It has no deadline unless you give one, and it goes on when its caller has gone. With no
        `stdin`, its standard input stays open for `write`.
        """
        arguments = CommandArguments(command, stdin, cwd, env, timeout)
        return AsyncProcess(await self._core.spawn(arguments))

    async def processes(self) -> list[AsyncProcess]:
        """List what `spawn` started: all that still run, and the latest 16 that have ended."""
        return list(map(AsyncProcess, await self._core.list_processes()))

    async def context(self, language: str = "python", *, cwd: Folder | None = None) -> AsyncContext:
        """Start a further kernel in this sandbox, with variables of its own."""
        arguments = ContextArguments(language, cwd)
        return AsyncContext(self._core, await self._core.create_context(arguments))

    async def contexts(self) -> list[AsyncContext]:
        """List the further kernels. One that `run` started has its language as its id."""
        return [AsyncContext(self._core, info) for info in await self._core.list_contexts()]

    async def languages(self) -> list[str]:
        """List the languages that the image has a kernel for. Any other raises `ValueError`."""
        return await self._core.languages()

    async def interrupt(self) -> None:
        """Send SIGINT to the running cell of each kernel. One that goes on for 2 s is killed."""
        await self._core.interrupt()

    async def reset(self) -> None:
        """Go on in a fresh, empty sandbox, once the cells before this call have ended."""
        await self._core.reset()

    async def variables(self) -> list[Variable]:
        """List up to 1,000 names that cells or `setup` have bound, except those that start `_`."""
        return await self._core.variables()

    async def checkpoint(self) -> Checkpoint:
        """Save the variables and the files, once the cells before this call have ended."""
        return await self._core.checkpoint()

    async def fork(self, key: str | None = None) -> AsyncSession:
        """Lease a new session that starts with a copy of this one's variables and files.

        It has the same profile, but not this lease's `env`, `metadata` or `tools`.
        """
        return self._wrap(await self._core.fork(None if key is None else check_key(key)))

    async def notebook(self) -> NotebookNode:
        """Return the latest 1,000 cells, or 8 MiB of them, as a notebook for `nbformat.write`.

        Failed cells are included, and each cell's times are in its `metadata.execution`.
        """
        return await self._core.notebook()

    async def close(self) -> None:
        """End the lease, and delete any stored state. A running cell returns `interrupted`.

        The sandbox is destroyed in the background.
        """
        await self._core.close()
