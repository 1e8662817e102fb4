"""AsyncPool, and what it shares with the pool of `connect_async`."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Coroutine, Generator, Mapping
from typing import TYPE_CHECKING, Any

from ..arguments import CellArguments, LeaseArguments
from ..config import Settings, arguments_of, check_key, with_arguments
from ..pool import LocalPool
from ..records import Stats
from ..relay import OnOutput, Running, relay
from ..result import Result
from ..session import Checkpoint
from ..session.host_tools import Functions, Toolbox
from .protocols import PoolCore, SessionCore
from .session import AsyncSession

if TYPE_CHECKING:
    from typing_extensions import Self


class Lease(Coroutine[Any, Any, AsyncSession]):
    """What `AsyncPool.lease` returns: await it, make a task of it, or enter it."""

    def __init__(self, opening: Coroutine[Any, Any, AsyncSession]) -> None:
        self._opening = opening

    def __await__(self) -> Generator[Any, None, AsyncSession]:
        return self._opening.__await__()

    def send(self, value: Any) -> Any:
        return self._opening.send(value)

    def throw(self, *error: Any) -> Any:
        return self._opening.throw(*error)

    def close(self) -> None:
        self._opening.close()

    async def __aenter__(self) -> AsyncSession:
        self._session = await self._opening
        return self._session

    async def __aexit__(self, *exc_info: object) -> None:
        await self._session.__aexit__(*exc_info)


class AsyncPoolBase:
    def __init__(self, core: PoolCore) -> None:
        self._core = core
        self._sessions: weakref.WeakValueDictionary[SessionCore, AsyncSession]
        self._sessions = weakref.WeakValueDictionary()

    def _wrap(self, core: SessionCore) -> AsyncSession:
        return self._sessions.setdefault(core, AsyncSession(core, self._wrap))

    async def __aenter__(self) -> Self:
        try:
            await self._core.open()
        except asyncio.CancelledError:
            await self.close()  # there will be no exit to do it
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def lease(
        self,
        key: str | None = None,
        *,
        restore: Checkpoint | None = None,
        tools: Functions | None = None,
        profile: str | None = None,
        env: Mapping[str, str] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Lease:
        """A session: the key's own if it has one, else a new one, after a wait if the pool is full.

        Leaving `async with` ends a lease that has no key. One with a key lasts until it is closed
        or expires. `restore` starts the new session from a checkpoint. `tools` are functions
        of the host that its cells may call; they replace any that the session had.

        `profile` names one of the pool's profiles. `env` adds environment variables to this lease's
        sandboxes, and `metadata` is text of your own that is kept with it. All three hold for the
        whole lease: asking a key's session for other ones is a ValueError.
        """
        key = None if key is None else check_key(key)
        toolbox = None if tools is None else Toolbox(tools)
        return Lease(self._lease(key, restore, toolbox, LeaseArguments(profile, env, metadata)))

    async def _lease(
        self,
        key: str | None,
        restore: Checkpoint | None,
        toolbox: Toolbox | None,
        arguments: LeaseArguments,
    ) -> AsyncSession:
        return self._wrap(await self._core.lease(key, restore, toolbox, arguments))

    async def get(self, key: str) -> AsyncSession | None:
        """The key's session, if it has one, awake or asleep. This never creates one."""
        core = await self._core.get(check_key(key))
        return self._wrap(core) if core else None

    async def sessions(self, *, asleep: bool = False) -> list[AsyncSession]:
        """The sessions that are awake; with `asleep`, also those in the store, which stay there.

        Over HTTP, those of this token.
        """
        return [self._wrap(core) for core in await self._core.sessions(asleep)]

    async def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        structured: bool = False,
        language: str | None = None,
    ) -> Result:
        """Run one cell in a sandbox of its own. The arguments are those of a session's `run`."""
        cell = CellArguments(code, timeout, structured, language)
        if on_output is None:  # in the caller's own task, so a cancellation ends the lease at once
            return await self._core.run(cell, None)
        return await relay(lambda sink: Running.of(self._core.run(cell, sink)), on_output)

    async def describe(self, *, profile: str | None = None) -> str:
        """The sandboxes, for a tool's description: limits, packages, what lasts, no network."""
        return await self._core.describe(profile)

    async def stats(self) -> Stats:
        """The pool's counts at this moment."""
        return await self._core.stats()

    async def close(self) -> None:
        """End every lease, and wait until every sandbox is gone. A store keeps those with a key.

        Over HTTP, hang up: this client's leases with no key end, and keyed ones stay.
        """
        await self._core.close()


@with_arguments
class AsyncPool(AsyncPoolBase):
    """A pool of warm sandboxes, for asyncio. It opens on entry or on first use."""

    _core: LocalPool

    @arguments_of(Settings)
    def __init__(self, **options: Any) -> None:
        super().__init__(LocalPool(**options))

    async def wait(self) -> None:
        """Wait until `warm` sandboxes are ready, in each profile."""
        await self._core.wait()
