"""A lease in a service. The methods are those of AsyncSession, which documents them."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx

from ..config import check_callback, check_code, check_key, check_seconds
from ..errors import Closed
from ..records import Variable
from ..result import Output, Result
from ..session import AsyncSession, Checkpoint
from ..session.session import OnOutput
from ..wire import LEASE_HEADER, SANDBOX_HEADER, to_segment
from .files import RemoteFiles
from .http_client import HttpClient
from .replies import record_of, result_of

if TYPE_CHECKING:
    from nbformat import NotebookNode

    from .pool import AsyncRemotePool

Body = dict[str, object]
Sink = Callable[[Output], None]
Runner = Callable[[Sink | None], Coroutine[Any, Any, Result]]


class AsyncRemoteSession(AsyncSession):
    def __init__(self, pool: AsyncRemotePool, about: dict[str, Any]) -> None:
        self._pool = pool
        self._http = pool._http
        self._key = about["key"]
        self._route = f"/sessions/{to_segment(about['name'])}"
        self._headers = {LEASE_HEADER: about["lease"]}
        self._sandbox_id: str | None = about["sandbox_id"]
        self._turn = asyncio.Lock()  # requests on two connections could overtake one another
        self._closed = None
        self._files = RemoteFiles(self, pool._limits)

    @property
    def sandbox_id(self) -> str | None:
        """The backend's id of the sandbox, as of the last reply."""
        return None if self._closed else self._sandbox_id

    async def run(
        self, code: str, *, timeout: float | None = None, on_output: OnOutput | None = None
    ) -> Result:
        cell = cell_body(code, timeout, on_output)
        return await relay(lambda sink: self._run(cell, sink), on_output)

    async def _run(self, cell: Body, sink: Sink | None) -> Result:
        async with self._turn, self._open("POST", "/run", cell, events=bool(sink)) as reply:
            result, about = await read_cell(self._http, reply, sink)
        self._sandbox_id = about.get("sandbox_id", self._sandbox_id)
        return result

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
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "checkpoint")
            async with self._turn, self._open("GET", "/checkpoint") as reply:
                with path.open("wb") as file:
                    async for chunk in reply.aiter_raw():
                        file.write(chunk)
            return await asyncio.to_thread(Checkpoint.load, path)

    async def fork(self, key: str | None = None) -> AsyncSession:
        body: Body = {"key": None if key is None else check_key(key)}
        async with self._turn:
            return await self._pool._take(self._open("POST", "/fork", body, events=key is None))

    async def close(self) -> None:
        with contextlib.suppress(Closed):
            await self._ask("DELETE", "")
            self._closed = Closed("The session was closed.")

    def _end(self, reason: str) -> asyncio.Task[None]:
        return asyncio.create_task(self.close())

    def _check_open(self) -> None:
        self._pool._check_usable()
        if self._closed:
            raise Closed(str(self._closed), self._closed.reason)

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, path: str, body: Body | None = None, **options: Any
    ) -> AsyncIterator[httpx.Response]:
        self._check_open()
        try:
            async with self._http.open(
                method, self._route + path, body, headers=self._headers, **options
            ) as reply:
                self._sandbox_id = reply.headers.get(SANDBOX_HEADER) or None
                yield reply
        except Closed as closed:
            if closed.reason != "pool_closed":  # after a restart, a stored session is back
                self._closed = Closed(str(closed), closed.reason)
            raise

    async def _ask(self, method: str, path: str, **options: Any) -> Any:
        async with self._open(method, path, **options) as reply:
            return await self._http.read(reply)


def cell_body(code: str, timeout: float | None, on_output: object) -> Body:
    check_callback(on_output)
    seconds = None if timeout is None else check_seconds("timeout", timeout)
    return {"code": check_code(code), "timeout": seconds}


async def read_cell(
    line: HttpClient, reply: httpx.Response, sink: Sink | None
) -> tuple[Result, dict[str, Any]]:
    """The result, and what the stream said of the session."""
    if sink is None:
        return result_of(await line.read(reply)), {}
    last: dict[str, Any] = {}
    async for name, data in line.events(reply):
        if name == "output":
            sink(data)
        else:
            last[name] = data
    if "result" not in last:
        raise line.broken()
    return result_of(last["result"]), last.get("session", {})


async def relay(run: Runner, on_output: OnOutput | None) -> Result:
    """The reply is read apart from the callback, which may be slow, or call the session."""
    if on_output is None:
        return await run(None)
    outputs: asyncio.Queue[Output | None] = asyncio.Queue()
    running = asyncio.create_task(run(outputs.put_nowait))
    running.add_done_callback(lambda _: outputs.put_nowait(None))
    try:
        while output := await outputs.get():
            if inspect.isawaitable(pending := on_output(output)):
                await pending
        return running.result()
    finally:
        running.cancel()
