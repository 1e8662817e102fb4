"""Pool. The methods are those of AsyncPool, which documents them."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any

from ..config import Options, check_key
from ..pool import AsyncPool
from ..records import Stats
from ..result import Result
from ..session import AsyncSession, Checkpoint
from ..session.session import OnOutput
from ..session.tools import Functions, Toolbox
from .portal import Portal
from .session import Session, end_unless_keyed

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _ToolLoop:
    """Async tools get a loop of their own, so that one which blocks holds up no cell."""

    _portal: Portal | None = None

    def run(self, work: Coroutine[Any, Any, bytes]) -> asyncio.Future[bytes]:
        self._portal = self._portal or Portal()
        return self._portal.lend(work)

    def stop(self) -> None:
        if self._portal:
            self._portal.stop(lambda: asyncio.sleep(0), wait=False)


class Pool:
    """A pool of warm sandboxes. It opens as it is made; docs/api.md describes the arguments."""

    def __init__(self, **options: Unpack[Options]) -> None:
        self._core = AsyncPool(**options)
        self._portal, self._tool_loop = Portal(), _ToolLoop()
        self._faces: weakref.WeakValueDictionary[AsyncSession, Session]
        self._faces, self._faces_lock = weakref.WeakValueDictionary(), threading.Lock()
        weakref.finalize(self, _close, self._core, self._portal, self._tool_loop)  # at exit, too
        try:
            self._portal.call(self._core._open)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _face(self, core: AsyncSession) -> Session:
        with self._faces_lock:
            return self._faces.setdefault(core, Session(core, self._portal, self._face))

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

    def get(self, key: str) -> Session | None:
        """The key's session, if it has one. This never creates one."""
        core = self._portal.call(lambda: self._core.get(key))
        return self._face(core) if core else None

    def sessions(self) -> list[Session]:
        return [self._face(core) for core in self._portal.call(self._core.sessions)]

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

    def describe(self) -> str:
        """The sandboxes, for a tool's description: limits, packages, what lasts, no network."""
        return self._portal.call(self._core.describe)

    def stats(self) -> Stats:
        if not self._portal.usable:
            return self._core._stats()
        return self._portal.call(self._core.stats)

    def close(self) -> None:
        """End every lease, and wait until every sandbox is gone."""
        _close(self._core, self._portal, self._tool_loop)


def _close(core: AsyncPool, portal: Portal, tool_loop: _ToolLoop) -> None:
    portal.stop(core.close)
    tool_loop.stop()
