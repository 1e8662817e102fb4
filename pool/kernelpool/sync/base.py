"""What Pool shares with the pool of `connect`."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import Coroutine, Mapping
from typing import TYPE_CHECKING, Any

from ..api.pool import AsyncPoolBase
from ..api.protocols import PoolCore, SessionCore
from ..arguments import CellArguments, LeaseArguments
from ..config import check_key
from ..records import Stats
from ..relay import OnOutput, Running
from ..result import Result
from ..session import Checkpoint
from ..session.host_tools import Functions, Toolbox
from .portal import Portal, documented_as
from .session import Session, end_unless_keyed

if TYPE_CHECKING:
    from typing_extensions import Self


class _ToolLoop:
    """Async tools get a loop of their own, so that one which blocks holds up no cell."""

    _portal: Portal | None = None

    def run(self, work: Coroutine[Any, Any, bytes]) -> asyncio.Future[bytes]:
        self._portal = self._portal or Portal()
        return self._portal.run_for_other_loop(work)

    def stop(self) -> None:
        if self._portal:
            self._portal.stop(lambda: asyncio.sleep(0), wait=False)


@documented_as(AsyncPoolBase)
class PoolBase:
    """Opens `core` on an event loop of its own."""

    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._portal = portal = Portal()
        self._tool_loop = tool_loop = _ToolLoop()
        self._sessions: weakref.WeakValueDictionary[SessionCore, Session]
        self._sessions, self._sessions_lock = weakref.WeakValueDictionary(), threading.Lock()

        def close() -> None:
            portal.stop(core.close)
            tool_loop.stop()

        self._close = close
        weakref.finalize(self, close)  # at exit, too
        try:
            portal.call(core.open)
        except BaseException:
            close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _wrap(self, core: SessionCore) -> Session:
        with self._sessions_lock:
            return self._sessions.setdefault(core, Session(core, self._portal, self._wrap))

    def lease(
        self,
        key: str | None = None,
        *,
        restore: Checkpoint | None = None,
        tools: Functions | None = None,
        profile: str | None = None,
        env: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Session:
        key = None if key is None else check_key(key)
        toolbox = None if tools is None else Toolbox(tools, self._tool_loop.run)
        arguments = LeaseArguments(profile, env, metadata)
        return self._wrap(
            self._portal.call(
                lambda: self._core.lease(key, restore, toolbox, arguments), end_unless_keyed
            )
        )

    def get(self, key: str) -> Session | None:
        core = self._portal.call(lambda: self._core.get(check_key(key)))
        return self._wrap(core) if core else None

    def sessions(self, *, asleep: bool = False) -> list[Session]:
        return list(map(self._wrap, self._portal.call(lambda: self._core.sessions(asleep))))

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
        return self._portal.relay(lambda sink: Running.of(self._core.run(cell, sink)), on_output)

    def describe(self, *, profile: str | None = None) -> str:
        return self._portal.call(lambda: self._core.describe(profile))

    def stats(self) -> Stats:
        return self._portal.call(self._core.stats)

    def close(self) -> None:
        self._close()
