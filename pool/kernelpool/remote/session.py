"""A session in a service."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx

from ..arguments import CellArguments, CommandArguments, ContextArguments
from ..errors import Closed
from ..groups import DEFAULT_PROFILE
from ..limits import Limits
from ..records import ContextInfo, Variable, record_of
from ..relay import OutputSink, Running
from ..result import Result, result_from_dict
from ..session import Checkpoint
from ..session.workspace.files import AsyncFiles
from ..tasks import in_thread, write_in_thread
from ..wire import IDEMPOTENCY_HEADER, LEASE_HEADER, SANDBOX_HEADER, to_segment
from .files import RemoteWorkspace
from .http_client import HttpClient
from .job import RemoteJob
from .process import RemoteProcess, command_body

if TYPE_CHECKING:
    from nbformat import NotebookNode

Body = dict[str, object]
Request = AbstractAsyncContextManager[httpx.Response]


class RemoteSession:
    """`adopt` gives the session that a request makes."""

    def __init__(
        self,
        http: HttpClient,
        about: dict[str, Any],
        limits: Limits,
        adopt: Callable[[Request], Awaitable[RemoteSession]],
    ) -> None:
        self.key: str | None = about["key"]
        self.profile: str = about.get("profile", DEFAULT_PROFILE)
        self.metadata: Mapping[str, str] = about.get("metadata", {})
        self.sandbox_id: str | None = about["sandbox_id"]  # as of the last reply
        self.closed: Closed | None = None
        self.files = AsyncFiles(RemoteWorkspace(self._open, self._ask, limits))
        self._http = http
        self._adopt = adopt
        self._route = f"/sessions/{to_segment(about['name'])}"
        self._headers = {LEASE_HEADER: about["lease"]}
        # Requests on two connections could overtake one another. Each kernel has its own queue.
        self._turns = collections.defaultdict[str | None, asyncio.Lock](asyncio.Lock)
        self._turn = self._turns[None]

    def start(self, cell: CellArguments, sink: OutputSink | None) -> Running[Result]:
        turn = self._turns[cell.context or cell.language]
        return Running.of(self._run("/run", cell_body(cell), sink, turn))

    def execute(self, command: CommandArguments, sink: OutputSink | None) -> Running[Result]:
        return Running.of(self._run("/exec", command_body(command), sink, asyncio.Lock()))

    async def _run(
        self, path: str, body: Body, sink: OutputSink | None, turn: asyncio.Lock
    ) -> Result:
        async with turn, self._open("POST", path, body, events=bool(sink)) as reply:
            result, about = await read_cell(self._http, reply, sink)
        self.sandbox_id = about.get("sandbox_id", self.sandbox_id)
        return result

    async def submit_job(self, cell: CellArguments, key: str | None) -> RemoteJob:
        headers = {} if key is None else {IDEMPOTENCY_HEADER: key}
        job = await self._ask("POST", "/jobs", body=cell_body(cell), headers=headers)
        return RemoteJob(job["id"], self._ask)

    async def job(self, id: str) -> RemoteJob:
        await (job := RemoteJob(id, self._ask)).read(2**31 - 1, 0)
        return job

    async def list_jobs(self) -> dict[str, bool]:
        return {job["id"]: job["done"] for job in (await self._ask("GET", "/jobs"))["jobs"]}

    async def spawn(self, command: CommandArguments) -> RemoteProcess:
        about = await self._ask("POST", "/processes", body=command_body(command))
        return RemoteProcess(about, self._ask)

    async def list_processes(self) -> list[RemoteProcess]:
        found = await self._ask("GET", "/processes")
        return [RemoteProcess(about, self._ask) for about in found["processes"]]

    async def create_context(self, arguments: ContextArguments) -> ContextInfo:
        body = {"language": arguments.language, "cwd": arguments.cwd}
        return record_of(ContextInfo, await self._ask("POST", "/contexts", body=body))

    async def list_contexts(self) -> list[ContextInfo]:
        found = await self._ask("GET", "/contexts")
        return [record_of(ContextInfo, about) for about in found["contexts"]]

    async def restart_context(self, id: str) -> None:
        await self._ask("POST", f"/contexts/{to_segment(id)}/restart")

    async def close_context(self, id: str) -> None:
        await self._ask("DELETE", f"/contexts/{to_segment(id)}")

    async def languages(self) -> list[str]:
        return list((await self._ask("GET", "/languages"))["languages"])

    async def interrupt(self) -> None:
        await self._ask("POST", "/interrupt")

    async def reset(self) -> None:
        async with self._turn:
            await self._ask("POST", "/reset")

    async def variables(self) -> list[Variable]:
        async with self._turn:
            found = await self._ask("GET", "/variables")
        return [record_of(Variable, variable) for variable in found["variables"]]

    async def notebook(self) -> NotebookNode:
        import nbformat

        book: NotebookNode = nbformat.from_dict(await self._ask("GET", "/notebook"))
        return book

    async def checkpoint(self) -> Checkpoint:
        # Windows cannot open a NamedTemporaryFile a second time.
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder, "checkpoint")).open("wb") as file:
                async with self._turn, self._open("GET", "/checkpoint") as reply:
                    await write_in_thread(reply.aiter_raw(), file)
            return await in_thread(lambda: Checkpoint.load(path))

    async def fork(self, key: str | None) -> RemoteSession:
        async with self._turn:
            return await self._adopt(self._open("POST", "/fork", {"key": key}, events=key is None))

    async def close(self) -> None:
        with contextlib.suppress(Closed):
            await self._ask("DELETE", "")
            self.closed, self.sandbox_id = Closed("The session was closed."), None

    def end(self) -> asyncio.Task[None]:
        return asyncio.create_task(self.close())

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, path: str, body: Body | None = None, **options: Any
    ) -> AsyncIterator[httpx.Response]:
        self._http.check_open()
        if self.closed:
            raise Closed(str(self.closed), self.closed.reason)
        options["headers"] = self._headers | options.get("headers", {})
        try:
            async with self._http.open(method, self._route + path, body, **options) as reply:
                self.sandbox_id = reply.headers.get(SANDBOX_HEADER) or None
                yield reply
        except Closed as closed:
            if closed.reason != "pool_closed":  # after a restart, a stored session is back
                self.closed, self.sandbox_id = Closed(str(closed), closed.reason), None
            raise

    async def _ask(self, method: str, path: str, **options: Any) -> Any:
        async with self._open(method, path, **options) as reply:
            return await self._http.read(reply)


def cell_body(cell: CellArguments) -> Body:
    body: Body = {"code": cell.code, "timeout": cell.timeout}
    # Older services lack these fields.
    later = {"structured": cell.structured, "language": cell.language, "context": cell.context}
    return body | {name: value for name, value in later.items() if value}


async def read_cell(
    http: HttpClient, reply: httpx.Response, sink: OutputSink | None
) -> tuple[Result, dict[str, Any]]:
    """The result, and what the stream said of the session."""
    if sink is None:
        return result_from_dict(await http.read(reply)), {}
    last: dict[str, Any] = {}
    async for name, data in http.events(reply):
        if name == "output":
            sink(data)
        else:
            last[name] = data
    if "result" not in last:
        raise http.broken()
    return result_from_dict(last["result"]), last.get("session", {})
