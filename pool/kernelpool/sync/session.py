"""Session and its files."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, cast

from ..api.job import AsyncJob
from ..api.protocols import SessionCore
from ..api.session import AsyncSession, SessionBase
from ..arguments import CellArguments, CommandArguments, CommandLine, ContextArguments, Folder
from ..config import HostPath, check_idempotency_key, check_key
from ..errors import Closed
from ..records import FileInfo, Variable
from ..relay import OnOutput
from ..result import Result
from ..session import Checkpoint, LocalSession
from ..session.workspace.files import AsyncFiles
from .context import Context
from .job import Job
from .portal import Portal, documented_as
from .process import Process

if TYPE_CHECKING:
    from nbformat import NotebookNode

_FileInfos = list[FileInfo]  # `list` means the method inside the class


@documented_as(AsyncFiles)
class Files:
    """A session's `/workspace`, as `session.files`. Paths are relative to that folder.

    A file appears whole or not at all, and no call waits for a running cell. Failures raise the
    built-in subclasses of `OSError`, or `LimitExceeded` for more than the workspace can hold.
    """

    def __init__(self, core: AsyncFiles, portal: Portal, owner: object) -> None:
        self._core = core
        self._call = portal.call
        self._owner = owner

    def write(self, path: HostPath, data: bytes | str) -> None:
        self._call(lambda: self._core.write(path, data))

    def read(self, path: HostPath) -> bytes:
        return self._call(lambda: self._core.read(path))

    def upload(self, source: HostPath, path: HostPath | None = None) -> None:
        self._call(lambda: self._core.upload(source, path))

    def download(self, path: HostPath, destination: HostPath | None = None) -> Path:
        return self._call(lambda: self._core.download(path, destination))

    def list(self, path: HostPath = ".", *, recursive: bool = True) -> _FileInfos:
        return self._call(lambda: self._core.list(path, recursive=recursive))

    def remove(self, path: HostPath) -> None:
        self._call(lambda: self._core.remove(path))


@documented_as(AsyncSession)
class Session(SessionBase):
    """One conversation's variables and files. Get one from `Pool.lease`.

    Leaving `with` closes a session that has no key. Any call after the end raises `Closed`.
    """

    def __init__(
        self, core: SessionCore, portal: Portal, wrap: Callable[[SessionCore], Session]
    ) -> None:
        super().__init__(core)
        self._portal = portal
        self._wrap = wrap  # the pool's method: a pool closes when nothing refers to it

    @property
    def files(self) -> Files:
        return Files(self._core.files, self._portal, self)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self.key is None:
            self.close()

    def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        structured: bool = False,
        language: str | None = None,
    ) -> Result:
        cell = CellArguments(code, timeout, structured, language)
        return self._portal.relay(lambda sink: self._core.start(cell, sink), on_output)

    def submit(
        self,
        code: str,
        *,
        timeout: float | None = None,
        structured: bool = False,
        language: str | None = None,
        idempotency_key: str | None = None,
    ) -> Job:
        cell, key = (
            CellArguments(code, timeout, structured, language),
            check_idempotency_key(idempotency_key),
        )
        core = self._portal.call(lambda: self._core.submit_job(cell, key))
        return Job(AsyncJob(core), self._portal, self)

    def job(self, id: str) -> Job:
        core = self._portal.call(lambda: self._core.job(check_key(id, "A job's id")))
        return Job(AsyncJob(core), self._portal, self)

    def jobs(self) -> list[str]:
        return list(self._portal.call(self._core.list_jobs))

    def exec(
        self,
        command: CommandLine,
        *,
        stdin: bytes | str | None = None,
        cwd: Folder | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
    ) -> Result:
        arguments = CommandArguments(command, stdin, cwd, env, timeout)
        return self._portal.relay(lambda sink: self._core.execute(arguments, sink), on_output)

    def spawn(
        self,
        command: CommandLine,
        *,
        stdin: bytes | str | None = None,
        cwd: Folder | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Process:
        arguments = CommandArguments(command, stdin, cwd, env, timeout)
        return Process(self._portal.call(lambda: self._core.spawn(arguments)), self._portal, self)

    def processes(self) -> list[Process]:
        cores = self._portal.call(self._core.list_processes)
        return [Process(core, self._portal, self) for core in cores]

    def context(self, language: str = "python", *, cwd: Folder | None = None) -> Context:
        arguments = ContextArguments(language, cwd)
        info = self._portal.call(lambda: self._core.create_context(arguments))
        return Context(self._core, info, self._portal, self)

    def contexts(self) -> list[Context]:
        infos = self._portal.call(self._core.list_contexts)
        return [Context(self._core, info, self._portal, self) for info in infos]

    def languages(self) -> list[str]:
        return self._portal.call(self._core.languages)

    def interrupt(self) -> None:
        self._portal.call(self._core.interrupt)

    def reset(self) -> None:
        self._portal.call(self._core.reset)

    def variables(self) -> list[Variable]:
        return self._portal.call(self._core.variables)

    def checkpoint(self) -> Checkpoint:
        return self._portal.call(self._core.checkpoint)

    def fork(self, key: str | None = None) -> Session:
        key = None if key is None else check_key(key)
        return self._wrap(self._portal.call(lambda: self._core.fork(key), end_unless_keyed))

    def notebook(self) -> NotebookNode:
        return self._portal.call(self._core.notebook)

    def close(self) -> None:
        with contextlib.suppress(Closed):
            self._portal.call(self._core.close)


def end_unless_keyed(session: SessionCore) -> None:
    """For a lease that Ctrl-C kept from its caller. A keyed one can be asked for again."""
    if session.key is None:
        session.end()


def local_session(session: Session) -> tuple[LocalSession, Portal]:
    """For our own commands."""
    return cast(LocalSession, session._core), session._portal  # noqa: SLF001 - as in local_pool
