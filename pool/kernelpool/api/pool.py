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
        """Return the key's session, or start a new one. If the pool is full, wait for a slot.

        Leaving `async with` ends a lease that has no key. A lease with a key lasts until it is
        closed or expires, so it is safe to lease the key on every turn. When an expired key comes
        back, its first result says that the earlier state is gone.

        Args:
            key: Your name for the conversation: 1 to 256 printable characters. Callers who race
                for one key get the same session.
            restore: A checkpoint to start the new session from.
            tools: Functions of the host that cells may call. They replace any earlier ones.
            profile: The name of one of the pool's profiles.
            env: Further environment variables for this lease's sandboxes.
            metadata: Text of your own to keep with the lease. It never enters the sandbox.

        Raises:
            PoolBusy: No slot came free, or no sandbox started, in time.
            ValueError: The key already has a session, and `restore` was given or `profile`, `env`
                or `metadata` differs. The session is untouched.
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
        """Return the key's session, awake or asleep, or `None`. This never creates one."""
        core = await self._core.get(check_key(key))
        return self._wrap(core) if core else None

    async def sessions(self, *, asleep: bool = False) -> list[AsyncSession]:
        """List the sessions that are awake. `asleep` adds those in the store, and wakes none.

        Over HTTP, these are the sessions of the caller's tenant.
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
        """Describe a sandbox for a model: its limits, its packages and what lasts between cells."""
        return await self._core.describe(profile)

    async def stats(self) -> Stats:
        """Return the pool's counts at this moment."""
        return await self._core.stats()

    async def close(self) -> None:
        """End every lease, and wait until every sandbox is gone. A store keeps those with a key.

        Over HTTP this only disconnects: the client's leases with no key end, and keyed ones stay.
        """
        await self._core.close()


@with_arguments
class AsyncPool(AsyncPoolBase):
    """A pool of warm sandboxes, for asyncio. It has the methods of `Pool`, as coroutines.

    It opens on entry or on first use, and `lease()` works with `await` and with `async with`. It
    belongs to the event loop that opened it: from a second `asyncio.run()`, its calls and those
    of its sessions raise `RuntimeError`.
    """

    _core: LocalPool

    @arguments_of(Settings)
    def __init__(self, **options: Any) -> None:
        super().__init__(LocalPool(**options))

    async def wait(self) -> None:
        """Wait until `warm` sandboxes are ready, in each profile."""
        await self._core.wait()
