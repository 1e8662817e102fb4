"""Session and its files. The methods are those of AsyncSession, which documents them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING

from ..config import HostPath
from ..errors import Closed
from ..records import FileInfo, Variable
from ..result import Output, Result
from ..session import AsyncSession, Checkpoint
from ..session.files import AsyncFiles
from ..session.session import OnOutput
from .portal import Portal

if TYPE_CHECKING:
    from nbformat import NotebookNode

_FileInfos = list[FileInfo]  # `list` means the method inside the class


class Files:
    """The session's /workspace. Paths are relative to it."""

    def __init__(self, core: AsyncFiles, portal: Portal, owner: object) -> None:
        self._core = core
        self._call = portal.call
        self._owner = owner

    def write(self, path: HostPath, data: bytes | str) -> None:
        """Create or replace a file. Text is written as UTF-8."""
        self._call(lambda: self._core.write(path, data))

    def read(self, path: HostPath) -> bytes:
        return self._call(lambda: self._core.read(path))

    def upload(self, source: HostPath, path: HostPath | None = None) -> None:
        """Copy a file or a folder from the host, to `path` or under its own name."""
        self._call(lambda: self._core.upload(source, path))

    def download(self, path: HostPath, destination: HostPath | None = None) -> Path:
        """Copy a file or a folder to the host, and return where it is."""
        return self._call(lambda: self._core.download(path, destination))

    def list(self, path: HostPath = ".", *, recursive: bool = True) -> _FileInfos:
        """The files under a folder. With `recursive=False`: its own files and folders."""
        return self._call(lambda: self._core.list(path, recursive=recursive))

    def remove(self, path: HostPath) -> None:
        """Remove a file, or a folder with all that it holds."""
        self._call(lambda: self._core.remove(path))


class Session:
    """One conversation's kernel and files. Get one from `Pool.lease`."""

    def __init__(
        self, core: AsyncSession, portal: Portal, face: Callable[[AsyncSession], Session]
    ) -> None:
        self._core = core
        self._portal = portal
        self._face = face  # the pool's method: a pool closes when nothing refers to it

    def __repr__(self) -> str:
        return repr(self._core)

    @property
    def key(self) -> str | None:
        return self._core.key

    @property
    def sandbox_id(self) -> str | None:
        """The backend's id of the current sandbox, or None between two and after the end."""
        return self._core.sandbox_id

    @property
    def files(self) -> Files:
        return Files(self._core.files, self._portal, self)

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self.key is None:
            self.close()

    def run(
        self, code: str, *, timeout: float | None = None, on_output: OnOutput | None = None
    ) -> Result:
        """Run a cell, after the ones before it. `on_output` is called on this thread."""
        core = self._core
        events: SimpleQueue[Output | asyncio.Task[Result] | Closed] = SimpleQueue()
        cell = core._cell(code, timeout, on_output, events.put if on_output is not None else None)

        def start() -> None:
            try:
                core._submit(cell).add_done_callback(events.put)
            except Closed as closed:
                events.put(closed)

        try:
            self._portal.post(start)
            while isinstance(event := events.get(), dict):
                assert on_output is not None
                on_output(event)
        except BaseException:
            with contextlib.suppress(Closed):
                self._portal.post(cell.abandon, core._seat)
            raise
        if isinstance(event, Closed):
            raise event
        return event.result()

    def interrupt(self) -> None:
        """Stop the running cell, if there is one."""
        self._portal.call(self._core.interrupt)

    def reset(self) -> None:
        """Go on in a fresh, empty sandbox."""
        self._portal.call(self._core.reset)

    def variables(self) -> list[Variable]:
        """The names that cells have bound, each with a short summary."""
        return self._portal.call(self._core.variables)

    def checkpoint(self) -> Checkpoint:
        """The variables and the files as they are now."""
        return self._portal.call(self._core.checkpoint)

    def fork(self, key: str | None = None) -> Session:
        """A new lease that starts with a copy of this one's variables and files."""
        return self._face(self._portal.call(lambda: self._core.fork(key), undo=end_unless_keyed))

    def notebook(self) -> NotebookNode:
        """The conversation's latest cells, failures included. `nbformat.write` saves it."""
        return self._portal.call(self._core.notebook)

    def close(self) -> None:
        """End the lease, and delete any stored state. The sandbox goes in the background."""
        with contextlib.suppress(Closed):
            self._portal.call(self._core.close)


def end_unless_keyed(session: AsyncSession) -> None:
    """For a lease that Ctrl-C kept from its caller. A keyed one can be asked for again."""
    if session.key is None:
        session._end("closed")
