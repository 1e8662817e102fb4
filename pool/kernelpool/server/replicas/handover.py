"""Puts the keyed sessions of a replica that is stopping to sleep, for another to wake."""

from __future__ import annotations

import asyncio

from ...errors import KernelPoolError
from ...pool import LocalPool
from ...session import LocalSession
from ...tasks import Tasks

_AT_ONCE = 4
_RETRY_SECONDS = 0.5


class Handover:
    def __init__(self, pool: LocalPool) -> None:
        self._pool = pool
        self._tasks = Tasks()
        self._under_way: dict[LocalSession, asyncio.Task[bool]] = {}

    async def of(self, session: LocalSession) -> bool:
        """Whether it has left this replica."""
        return await asyncio.shield(self._begin(session))

    async def of_idle(self) -> bool:
        """This only begins it. Whether any keyed session is still awake."""
        keyed = [session for session in await self._pool.sessions() if session.key is not None]
        for session in keyed:
            if not session.expiry.calls and len(self._under_way) < _AT_ONCE:
                self._begin(session)
        return bool(keyed)

    def _begin(self, session: LocalSession) -> asyncio.Task[bool]:
        if session not in self._under_way:
            self._under_way[session] = self._tasks.spawn(self._suspend(session))
        return self._under_way[session]

    async def _suspend(self, session: LocalSession) -> bool:
        try:
            await self._pool.suspend(session, insist=True)
        except (KernelPoolError, OSError):  # which the pool has logged
            if not (session.closed or session.expiry.calls):
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            del self._under_way[session]
        return bool(session.closed or session.lifecycle.asleep)
