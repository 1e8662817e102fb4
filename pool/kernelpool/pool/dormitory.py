"""Puts keyed sessions to sleep in the store, and wakes them."""

from __future__ import annotations

import asyncio
import functools
import math
import time
import weakref
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from ..config import Settings
from ..errors import KernelPoolError
from ..session import AsyncSession
from ..session.history import History
from ..session.notices import Loss
from ..session.variables import NotMoved
from ..tasks import Tasks, in_thread, log, settled
from .store import Store

T = TypeVar("T")

LEAST_IDLE_SECONDS = 0.2  # a session that was just leased is about to be used
RETRY_SECONDS = 60.0
TIDY_SECONDS = 3600.0
REMEMBERED_TOOLS = 10_000

DROPPED = "The stored session for this key had expired, or was dropped to make room."


class Places(Protocol):
    async def admit(self, deadline: float | None = None) -> None:
        """Wait for a place, which the caller fills at once."""

    def seat(self, session: AsyncSession, waited: float) -> None: ...

    def unseat(self, session: AsyncSession, reason: str) -> None: ...


class Dormitory:
    def __init__(self, store: Store, settings: Settings, places: Places, tasks: Tasks) -> None:
        self.handles: weakref.WeakValueDictionary[str, AsyncSession] = weakref.WeakValueDictionary()
        self._with_tools: dict[str, AsyncSession] = {}  # which only a handle can remember
        self.drowsy: dict[AsyncSession, asyncio.Task[None]] = {}
        self._store = store
        self._settings = settings
        self._places = places
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._last_job: asyncio.Task[Any] | None = None
        self._failed: weakref.WeakKeyDictionary[AsyncSession, float] = weakref.WeakKeyDictionary()
        self._tidying = self._loop.call_later(TIDY_SECONDS, self._tidy)

    def _disk(self, job: Callable[..., T], *arguments: object) -> asyncio.Task[T]:
        """Run on a thread, after the jobs before it, so that a delete never overtakes a save."""
        before = self._last_job

        async def run() -> T:
            if before:
                await settled(before, None)
            return await in_thread(functools.partial(job, *arguments))

        self._last_job = task = self._tasks.spawn(run())
        task.add_done_callback(self._forget_job)
        return task

    def _forget_job(self, task: asyncio.Task[Any]) -> None:
        if self._last_job is task:
            self._last_job = None

    def _tidy(self) -> None:
        self._disk(self._store.tidy)
        self._tidying = self._loop.call_later(TIDY_SECONDS, self._tidy)

    async def holds(self, key: str) -> bool:
        return bool(await asyncio.shield(self._disk(self._store.find, key)))

    async def was_dropped(self, key: str) -> bool:
        return await asyncio.shield(self._disk(self._store.was_dropped, key))

    def delete(self, key: str) -> asyncio.Task[None]:
        self.handles.pop(key, None)
        self._with_tools.pop(key, None)
        return self._disk(self._store.delete, key)

    def lay_down(self, session: AsyncSession, key: str) -> None:
        """From now on the session is in the store, and its next call wakes it."""
        self.handles[key] = session
        if session._seat.desk.toolbox.specs:
            self._with_tools[key] = session
            if len(self._with_tools) > REMEMBERED_TOOLS:
                del self._with_tools[next(iter(self._with_tools))]
        session._expiry.cancel()
        session._history = History()
        session._seat.wake = functools.partial(self._wake, session, key)

    async def _wake(self, session: AsyncSession, key: str) -> None:
        started = time.monotonic()
        state = await asyncio.shield(self._disk(self._store.load, key))
        await self._places.admit()
        self._disk(self._store.mark_awake, key)
        session._seat.wake = None
        self.handles.pop(key, None)
        self._with_tools.pop(key, None)
        self._places.seat(session, time.monotonic() - started)
        age = time.time() - (state.born or math.inf) if state else 0
        if state and age < (self._settings.max_lifetime or math.inf):
            session._inherit(state)
            session._expiry.start(state.born)
        else:
            self.delete(key)
            ended = "The stored session for this key had reached its lifetime."
            session._seat.tell(Loss(ended if state else DROPPED))
            session._expiry.start(time.time())

    def make_room(self, sessions: Iterable[AsyncSession], places: int) -> None:
        """Have this many of the longest-idle sessions on their way to sleep."""
        now = self._loop.time()
        idle = [
            session
            for session in sessions
            if session not in self.drowsy
            and not (session._expiry.calls or session._seat.is_moving)
            and now - session._expiry.last_used >= LEAST_IDLE_SECONDS
            and now - self._failed.get(session, -math.inf) >= RETRY_SECONDS
        ]
        idle.sort(key=lambda session: session._expiry.last_used)
        for session in idle[: max(places - len(self.drowsy), 0)]:
            self._begin(session, self._sleep(session, insist=False))

    def on_idle(self, session: AsyncSession) -> None:
        self._begin(session, self._sleep(session, insist=True), self.drowsy.get(session))

    async def close(self, sessions: Iterable[AsyncSession]) -> None:
        """Save them all. A cell that is running is interrupted first, and no other begins."""
        self._tidying.cancel()
        few = asyncio.Semaphore(4)

        async def save(session: AsyncSession) -> None:
            async with few:
                await self._sleep(session, insist=True, closing=True)

        for session in list(sessions):
            session._turns.dismiss()
            self._begin(session, save(session), self.drowsy.get(session))
        while self.drowsy:
            await asyncio.wait(self.drowsy.values())

    def _begin(
        self,
        session: AsyncSession,
        sleeping: Coroutine[Any, Any, None],
        after: asyncio.Task[None] | None = None,
    ) -> None:
        async def run() -> None:
            try:
                if after:
                    await settled(after, None)
                await sleeping
            finally:
                if self.drowsy[session] is asyncio.current_task():
                    del self.drowsy[session]

        self.drowsy[session] = self._tasks.spawn(run())

    async def _sleep(self, session: AsyncSession, insist: bool, closing: bool = False) -> None:
        key, expiry = session.key, session._expiry
        assert key is not None
        used = expiry.last_used

        def is_wanted() -> bool:
            return not closing and bool(expiry.calls or expiry.last_used != used)

        # A call that came first may hold the turn for long, and another session could go instead.
        if not is_wanted():
            async with session._turns.take():
                if session._closed or session._seat.wake:
                    return
                saved = not is_wanted() and await self._save(session, key, insist)
                if saved and not session._closed and not is_wanted():
                    session._seat.clear("asleep")
                    self._places.unseat(session, "asleep")
                    self.lay_down(session, key)
        if not (session._closed or session._seat.wake):
            self._disk(self._store.mark_awake, key)
            expiry.start()

    async def _save(self, session: AsyncSession, key: str, insist: bool) -> bool:
        """If this fails the session stays awake, so nothing is lost while the pool is open."""
        try:
            state = replace(await session._capture(insist=insist), born=session._expiry.born)
            if not session._closed:
                await self._disk(self._store.save, key, state)
        except (NotMoved, OSError, KernelPoolError) as error:
            if not session._closed:
                log.warning("a session could not be put to sleep: %s", error)
            self._failed[session] = self._loop.time()
            return False
        return True
