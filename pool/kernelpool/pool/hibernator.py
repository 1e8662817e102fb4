"""Decides when keyed sessions are suspended: when idle, to make room, and as the pool closes."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import math
import weakref
from collections.abc import Iterable, Mapping

from ..errors import KernelPoolError
from ..session import LocalSession
from ..tasks import Tasks, log, settled
from .admission import Admission, Slot

LEAST_IDLE_SECONDS = 0.2  # a session that was just leased is about to be used
LONG_IDLE_SECONDS = 10.0  # then it makes room even for a group that holds more than its own
RETRY_SECONDS = 60.0


class Hibernator:
    def __init__(self, tasks: Tasks) -> None:
        self.suspending: dict[LocalSession, asyncio.Task[Exception | None]] = {}
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._few = asyncio.Semaphore(4)
        self._failed: weakref.WeakKeyDictionary[LocalSession, float] = weakref.WeakKeyDictionary()

    def make_room(self, live: Mapping[LocalSession, Slot], admission: Admission) -> None:
        """Have as many idle sessions on their way to the store as the waiters need."""
        now = self._loop.time()
        idle = [
            session
            for session in live
            if session.sleeps
            and session not in self.suspending
            and not (session.expiry.calls or session.slot.is_busy or session.processes.at_risk())
            and now - session.expiry.last_used >= LEAST_IDLE_SECONDS
            and now - self._failed.get(session, -math.inf) >= RETRY_SECONDS
        ]
        idle.sort(key=lambda session: session.expiry.last_used)
        by_slot = {live[session]: session for session in idle}
        long_idle = {live[s] for s in idle if now - s.expiry.last_used >= LONG_IDLE_SECONDS}
        leaving = [live[session] for session in self.suspending if session in live]
        for slot in admission.to_free(by_slot, long_idle, leaving):
            self.suspend(by_slot[slot], insist=False)

    async def close(self, sessions: Iterable[LocalSession]) -> None:
        """Save them all. A cell that is running is interrupted first, and no other begins."""
        for session in list(sessions):
            session.drain()
            self.suspend(session, insist=True, closing=True)
        while self.suspending:
            await asyncio.wait(self.suspending.values())

    async def suspend_now(self, session: LocalSession, *, insist: bool) -> None:
        """For a caller who asked for it. If the session stays awake, this raises the reason."""
        self.suspend(session, insist=insist)
        if error := await asyncio.shield(self.suspending[session]):
            raise error
        session.check_open()
        if not session.lifecycle.asleep:
            raise KernelPoolError("The session stays awake, as a call is using it. Try again.")

    def suspend(self, session: LocalSession, *, insist: bool, closing: bool = False) -> None:
        earlier, last_used = self.suspending.get(session), session.expiry.last_used

        async def run() -> Exception | None:
            try:
                if earlier:
                    await settled(earlier, None)
                async with self._few if closing else contextlib.nullcontext():
                    if closing or session.expiry.last_used == last_used:
                        await session.suspend(insist=insist)
            except (OSError, KernelPoolError) as error:
                if closing and not session.closed:
                    log.error("a session's latest state was lost as the pool closed: %s", error)
                elif not session.closed:
                    log.warning("a session could not be put to sleep, and stays awake: %s", error)
                self._failed[session] = self._loop.time()
                return error
            finally:
                if self.suspending[session] is asyncio.current_task():
                    del self.suspending[session]
            return None

        # Not in the trace, or under the request id, of the caller that it makes room for.
        self.suspending[session] = contextvars.Context().run(self._tasks.spawn, run())
