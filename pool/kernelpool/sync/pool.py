"""Pool. The methods are those of AsyncPool, which documents them."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from typing import Any

from ..config import Settings, arguments_of, check_key
from ..pool import AsyncPool
from ..records import Stats
from ..result import Result
from ..session import Checkpoint
from ..session.session import OnOutput
from ..session.tools import Functions, Toolbox
from .face import PoolFace
from .portal import Portal
from .session import Session, end_unless_keyed


class _ToolLoop:
    """Async tools get a loop of their own, so that one which blocks holds up no cell."""

    _portal: Portal | None = None

    def run(self, work: Coroutine[Any, Any, bytes]) -> asyncio.Future[bytes]:
        self._portal = self._portal or Portal()
        return self._portal.lend(work)

    def stop(self) -> None:
        if self._portal:
            self._portal.stop(lambda: asyncio.sleep(0), wait=False)


class Pool(PoolFace):
    """A pool of warm sandboxes. It opens as it is made; docs/api.md describes the arguments."""

    @arguments_of(Settings)
    def __init__(self, **options: Any) -> None:
        self._core, self._tool_loop = AsyncPool(**options), _ToolLoop()
        super().__init__(self._core, after=self._tool_loop.stop)

    def lease(
        self,
        key: str | None = None,
        *,
        restore: Checkpoint | None = None,
        tools: Functions | None = None,
    ) -> Session:
        """A session: the key's own if it has one, else a new one, after a wait if the pool is full.

        Leaving `with` ends a lease that has no key. One with a key lasts until it is closed or
        expires. `restore` starts the new session from a checkpoint. `tools` are functions of
        the host that its cells may call; they replace any that the session had.
        """
        key = None if key is None else check_key(key)
        toolbox = None if tools is None else Toolbox(tools, self._tool_loop.run)
        core = self._portal.call(
            lambda: self._core._lease(key, restore, toolbox), undo=end_unless_keyed
        )
        return self._face(core)

    def run(
        self, code: str, *, timeout: float | None = None, on_output: OnOutput | None = None
    ) -> Result:
        """Run one cell in a sandbox of its own."""
        core = self._portal.call(
            lambda: self._core._lease_for_one(code, timeout, on_output), undo=end_unless_keyed
        )
        with self._face(core) as session:
            return session.run(code, timeout=timeout, on_output=on_output)

    def wait(self) -> None:
        """Wait until the stock is full."""
        self._portal.call(self._core.wait)

    def stats(self) -> Stats:
        if not self._portal.usable:
            return self._core._stats()
        return self._portal.call(self._core.stats)
