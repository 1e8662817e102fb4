"""A session's commands: those that run, and the latest background ones that have ended."""

from __future__ import annotations

import asyncio
import errno
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Protocol

from ...arguments import CommandArguments
from ...config import Settings
from ...groups import Group
from ...kernel import Kernel
from ...relay import OutputSink, Running
from ...result import Result
from ...tasks import Tasks, settled
from ...text import one_line
from ..recovery.replacement import SandboxSlot
from .process import LocalProcess

MAX_ENDED = 16
SAVE_SECONDS = 30.0  # how often the files of a command that goes on are saved


class ProcessOwner(Protocol):
    settings: Settings
    slot: SandboxSlot

    @property
    def group(self) -> Group: ...

    @property
    def timeout(self) -> float: ...

    def in_use(self) -> AbstractContextManager[None]: ...

    async def kernel(self) -> Kernel: ...

    def checked(self, result: Result) -> Result:
        """As it is to be given to the caller."""

    def command_progressed(self, process: LocalProcess) -> None:
        """It has ended, or it goes on and may have changed files."""


class Processes:
    def __init__(self, owner: ProcessOwner, tasks: Tasks) -> None:
        self._owner, self._tasks = owner, tasks
        self._all: dict[str, LocalProcess] = {}

    def at_risk(self) -> tuple[str, ...]:
        """The background commands that end with the sandbox, for a notice."""
        live = (p for p in self.list() if p.running or p.halted == "pool_closed")
        return tuple(one_line(process.command, 60) for process in live)

    def list(self) -> list[LocalProcess]:
        return [process for process in self._all.values() if process.background]

    def get(self, id: str) -> LocalProcess:
        if id not in self._all:
            message = f"No process has this id. Only the last {MAX_ENDED} that ended are kept"
            raise ProcessLookupError(errno.ESRCH, message)
        return self._all[id]

    async def start(
        self, arguments: CommandArguments, *, background: bool, sink: OutputSink | None = None
    ) -> LocalProcess:
        owner = self._owner
        if arguments.timeout is None:
            timeout = owner.group.max_timeout if background else owner.timeout
            arguments = replace(arguments, timeout=timeout)
        with owner.in_use():
            for last_try in (False, True):
                kernel = await owner.kernel()
                process = LocalProcess(
                    kernel, arguments, background, owner.settings, owner.in_use, sink
                )
                await process.child.started()
                # The sandbox had ended when the command came, so nothing runs twice.
                died = process.child.died
                if last_try or not (died.done() and died.result().idle):
                    break
            self._all[process.id] = process
            self._tasks.spawn(self._supervise(process))
            if background:
                owner.command_progressed(process)  # the store must know that it would be lost
            if owner.slot.draining:
                process.halt("pool_closed")
            return process

    async def _supervise(self, process: LocalProcess) -> None:
        supervising = asyncio.ensure_future(process.supervise(self._owner.slot))
        while not await settled(supervising, SAVE_SECONDS):
            self._owner.command_progressed(process)
        del self._all[process.id]
        supervising.result()
        self._owner.command_progressed(process)
        if process.background:
            self._all[process.id] = process
            for old in [each for each in self.list() if not each.running][:-MAX_ENDED]:
                del self._all[old.id]

    def execute(self, arguments: CommandArguments, sink: OutputSink | None) -> Running[Result]:
        process: LocalProcess | None = None

        async def run() -> Result:
            nonlocal process
            with self._owner.in_use():
                process = await self.start(arguments, background=False, sink=sink)
                return self._owner.checked(await process.ended())

        def abandon() -> None:
            if process:  # it still gets its result, which a cancelled job keeps
                process.unread = True
                process.halt()
            else:
                task.cancel()

        task = self._tasks.spawn(run(), awaited=True)
        return Running(task, abandon)

    def halt_all(self) -> None:
        """The pool is closing."""
        for process in self._all.values():
            if process.running:
                process.halt("pool_closed")
