"""`connect`: the blocking face of the client."""

from __future__ import annotations

import asyncio
import contextlib
from queue import SimpleQueue

from ..errors import Closed
from ..records import Stats
from ..result import Output, Result
from ..session import AsyncSession, Checkpoint
from ..session.session import OnOutput
from ..sync import Session
from ..sync.face import PoolFace
from ..sync.portal import Portal
from ..sync.session import end_unless_keyed
from .pool import AsyncRemotePool
from .session import AsyncRemoteSession, Runner, cell_body


class _RemoteSession(Session):
    _core: AsyncRemoteSession

    def run(
        self, code: str, *, timeout: float | None = None, on_output: OnOutput | None = None
    ) -> Result:
        cell = cell_body(code, timeout, on_output)
        return _relay(self._portal, lambda sink: self._core._run(cell, sink), on_output)


class RemotePool(PoolFace):
    """The pool of a `kernelpool serve`. It connects as it is made, and is thread-safe."""

    _session_type = _RemoteSession

    def __init__(self, url: str | None = None, *, token: str | None = None) -> None:
        self._core = AsyncRemotePool(url, token=token)
        super().__init__(self._core)

    def lease(
        self, key: str | None = None, *, restore: Checkpoint | None = None, tools: object = None
    ) -> Session:
        """A session: the key's own, or a new one. One with no key ends with this client."""

        async def lease() -> AsyncSession:
            return await self._core.lease(key, restore=restore, tools=tools)

        return self._face(self._portal.call(lease, undo=end_unless_keyed))

    def run(
        self, code: str, *, timeout: float | None = None, on_output: OnOutput | None = None
    ) -> Result:
        """Run one cell in a sandbox of its own."""
        cell = cell_body(code, timeout, on_output)
        return _relay(self._portal, lambda sink: self._core._run(cell, sink), on_output)

    def stats(self) -> Stats:
        return self._portal.call(self._core.stats)


def _relay(portal: Portal, run: Runner, on_output: OnOutput | None) -> Result:
    """Run on the portal's loop, and call `on_output` on this thread."""
    if on_output is None:
        return portal.call(lambda: run(None))
    events: SimpleQueue[Output | asyncio.Task[Result]] = SimpleQueue()
    started: list[asyncio.Task[Result]] = []

    def start() -> None:
        started.append(asyncio.create_task(run(events.put)))
        started[0].add_done_callback(events.put)

    try:
        portal.post(start)
        while isinstance(event := events.get(), dict):
            on_output(event)
    except BaseException:
        with contextlib.suppress(Closed):
            portal.post(lambda: [task.cancel() for task in started])
        raise
    return event.result()
