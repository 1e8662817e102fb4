"""Calls that belong to a session and not to a caller, and what is kept of them afterwards."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import secrets
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

from ..config import check_idempotency_key
from ..errors import KernelPoolError, LimitExceeded, NoSuchJob
from ..limits import MIB
from ..relay import Running, Start
from ..result import Output, Result, result_from_dict
from ..tasks import Tasks, in_thread, log, resolve, settled
from ..text import shorten
from . import notices

MAX_UNFINISHED = 100
MAX_FINISHED = 500
MAX_KEPT_BYTES = 16 * MIB  # of the finished jobs' output, as JSON


class JobStorage(Protocol):
    async def load_jobs(self) -> list[bytes]: ...

    async def save_job(self, id: str, record: bytes | None) -> None:
        """None deletes it."""


class LocalJob:
    """A handle. It holds its own outputs, so it can be read after the session has dropped them."""

    def __init__(self, id: str, outputs: list[Output], result: Result | None = None) -> None:
        self.id = id
        self.stop: Callable[[], object] = lambda: None
        self.error: BaseException | None = None  # what kept it from beginning
        self._outputs = outputs
        loop = asyncio.get_running_loop()
        self._result: asyncio.Future[Result] = loop.create_future()
        self._progress: asyncio.Future[None] = loop.create_future()
        if result:
            self.finish(result)

    def add(self, output: Output) -> None:
        self._outputs.append(output)
        resolve(self._progress, None)
        self._progress = asyncio.get_running_loop().create_future()

    def finish(self, result: Result) -> None:
        self._result.set_result(result)
        resolve(self._progress, None)

    async def read(self, since: int, seconds: float | None) -> tuple[list[Output], bool]:
        if len(self._outputs) <= since and seconds != 0:
            await settled(self._progress, seconds)
        return self._outputs[since:], self._result.done()

    async def wait(self, seconds: float | None) -> Result | None:
        return self._result.result() if await settled(self._result, seconds) else None

    async def cancel(self) -> None:
        if not self._result.done():
            self.stop()


@dataclass
class _Entry:
    id: str
    request: str  # a digest of what was asked; empty if it could not begin, and may be repeated
    submitted: float
    summary: Result  # what is left once the output has been dropped
    finished: float = 0
    output: bytes = b""
    job: LocalJob | None = None  # until it has finished

    def encode(self) -> bytes:
        head = [self.id, self.request, self.submitted, self.summary.to_dict(), self.finished]
        return json.dumps(head).encode() + b"\n" + self.output

    @classmethod
    def decode(cls, record: bytes) -> _Entry:
        head, _, output = record.partition(b"\n")
        id, request, submitted, summary, finished = json.loads(head)
        return cls(id, request, submitted, result_from_dict(summary), finished, output)

    async def handle(self) -> LocalJob:
        if self.job or not (output := self.output):
            return self.job or LocalJob(self.id, [], self.summary)
        outputs, result = await in_thread(lambda: json.loads(output))
        return LocalJob(self.id, outputs, result_from_dict(result))


class Jobs:
    """`hold` is entered for as long as a job is unfinished.

    With a `storage`, a job is recorded there before it starts, and again before its result is
    given. So its id and its idempotency key outlast sleep and the program.
    """

    def __init__(
        self,
        tasks: Tasks,
        hold: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
        storage: JobStorage | None = None,
    ) -> None:
        self._tasks, self._hold, self._storage = tasks, hold, storage
        self._entries: dict[str, _Entry] | None = None if storage else {}  # the oldest first
        self._unsaved: set[str] = set()
        self._lock = asyncio.Lock()

    async def submit(self, start: Start[Result], request: object, key: str | None) -> LocalJob:
        """The caller owns the storage. Two requests are the same if their reprs are."""
        id = _digest(check_idempotency_key(key) or secrets.token_hex())
        # A task of its own: a job that has been recorded must start, whatever its caller does.
        adding = self._add(start, id, _digest(repr(request)))
        return await asyncio.shield(self._tasks.spawn(adding, awaited=True))

    async def _add(self, start: Start[Result], id: str, request: str) -> LocalJob:
        with contextlib.ExitStack() as held:
            held.enter_context(self._hold())
            async with self._lock:
                self._entries = entries = await self._load()
                if (known := entries.get(id)) and known.request:
                    if known.request != request:
                        raise ValueError(
                            "This idempotency key was used for another request. Give each "
                            "request a key of its own, and the same key only when you repeat it."
                        )
                    return await known.handle()
                if sum(1 for entry in entries.values() if entry.job) >= MAX_UNFINISHED:
                    raise LimitExceeded(
                        f"There are {MAX_UNFINISHED} unfinished jobs already. "
                        "Wait for some, or cancel them."
                    )
                outputs: list[Output] = []
                job = LocalJob(id, outputs)
                entry = _Entry(id, request, time.time(), _UNKNOWN, job=job)
                if self._storage:
                    await self._storage.save_job(id, entry.encode())
                entries.pop(id, None)
                entries[id] = entry
                try:
                    running = start(job.add)
                except Exception as error:
                    running = Running.of(_raise(error))
                job.stop = running.abandon
                self._tasks.spawn(self._finish(entry, running, outputs, held.pop_all()))
                return job

    async def _finish(
        self,
        entry: _Entry,
        running: Running[Result],
        outputs: list[Output],
        held: contextlib.ExitStack,
    ) -> None:
        job = entry.job
        assert job
        await settled(running.task, None)
        job.stop = lambda: None
        job.error = None if running.task.cancelled() else running.task.exception()
        result = _result_of(running.task)
        with held, contextlib.ExitStack() as last:
            last.callback(job.finish, result)
            entry.output = await in_thread(lambda: json.dumps([outputs, result.to_dict()]).encode())
            entry.summary, entry.finished = _without_output(result), time.time()
            entry.request = "" if job.error else entry.request
            self._unsaved.add(entry.id)
            self._trim(entry)
            try:
                await self.flush()
            except KernelPoolError as error:
                log.warning("a job's result could not be saved: %s", error)
            entry.job = None

    def _trim(self, newest: _Entry) -> None:
        entries = self._entries or {}
        room = MAX_KEPT_BYTES - len(newest.output)
        earlier = [each for each in entries.values() if not each.job and each is not newest]
        # By their ends: many may have come and gone while a long one ran beside them.
        earlier.sort(key=lambda each: each.finished or each.submitted)
        for count, entry in enumerate(reversed(earlier), 2):
            room -= len(entry.output)
            if count > MAX_FINISHED:
                self._unsaved.add(entries.pop(entry.id).id)
            elif room < 0 and entry.output:
                entry.output = b""
                self._unsaved.add(entry.id)

    async def flush(self) -> None:
        """Write what the storage lacks."""
        async with self._lock:
            while self._unsaved:
                id = self._unsaved.pop()
                entry = (self._entries or {}).get(id)
                try:
                    if self._storage:
                        await self._storage.save_job(id, entry.encode() if entry else None)
                except BaseException:
                    self._unsaved.add(id)
                    raise

    def unload(self) -> None:
        """The storage is no longer ours, and its next owner may add to it."""
        self._entries = None
        self._unsaved.clear()

    async def _load(self) -> dict[str, _Entry]:
        if self._entries is not None or not self._storage:
            return self._entries or {}
        entries = []
        for record in await self._storage.load_jobs():
            try:
                entries.append(_Entry.decode(record))
            except (ValueError, TypeError, LookupError):
                log.warning("the store's record of a job is damaged, so the job is unknown")
        return {entry.id: entry for entry in sorted(entries, key=lambda each: each.submitted)}

    async def get(self, id: str) -> LocalJob:
        if not (entry := (await self._load()).get(id)):
            raise NoSuchJob(
                f"The session has no job {id!r:.60}. A session remembers its last "
                f"{MAX_FINISHED} finished jobs, and they end with it."
            )
        return await entry.handle()

    async def list(self) -> dict[str, bool]:
        """Whether each has finished, by id, the oldest first."""
        return {id: not entry.job for id, entry in (await self._load()).items()}


_UNKNOWN = Result(status="crashed", exit_code=1, state="lost", notice=notices.JOB_UNKNOWN)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:24]


async def _raise(error: Exception) -> Result:
    raise error


def _result_of(task: asyncio.Task[Result]) -> Result:
    """Nobody may be there to catch an error, so a job always has a result."""
    if task.cancelled():
        return Result(status="interrupted", exit_code=130, notice=notices.JOB_CANCELLED)
    if error := task.exception():
        return Result(status="interrupted", exit_code=130, notice=notices.job_failed(error))
    return task.result()


def _without_output(result: Result) -> Result:
    error = result.error and replace(
        result.error, value=shorten(result.error.value, 200), traceback=""
    )
    return Result(
        status=result.status,
        exit_code=result.exit_code,
        state=result.state,
        workspace=result.workspace,
        error=error,
        seconds=result.seconds,
        usage=result.usage,
        truncated=True,
        notice=f"{result.notice or ''} {notices.JOB_OUTPUT_DROPPED}".lstrip(),
    )
