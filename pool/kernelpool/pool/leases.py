"""Who holds a session: the keys, the queue for a slot, and the end of each lease."""

from __future__ import annotations

import asyncio
import contextlib
import time
import weakref
from collections import OrderedDict
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, TypeVar

from ..backends.base import Volume
from ..config import Settings
from ..errors import Closed, PoolBusy, pool_closed
from ..kernel import Kernel
from ..result import Result
from ..session import LocalSession, notices
from ..session.lifecycle import State
from ..session.recovery.checkpoint import SavedState
from ..tasks import Tasks, settled
from .admission import Admission, NoSlot
from .events import Event, Observers
from .hibernator import Hibernator
from .warm_pool import WarmPool

if TYPE_CHECKING:
    from ..store import Store

T = TypeVar("T")

ROOM_CHECK_SECONDS = 0.05


class Latest(OrderedDict[str, T]):
    """A mapping that forgets its oldest entries."""

    def __init__(self, most: int = 10_000) -> None:
        super().__init__()
        self._most = most

    def put(self, key: str, value: T) -> None:
        self[key] = value
        if len(self) > self._most:
            self.popitem(last=False)


class Leases:
    def __init__(
        self,
        settings: Settings,
        slots: int,
        image: str,
        warm: WarmPool,
        store: Store | None,
        tasks: Tasks,
        observers: Observers,
    ) -> None:
        self.admission = Admission(slots, settings.max_waiting)
        self.image = image
        self.live: dict[LocalSession, None] = {}  # the ones that hold a slot
        self.endings: Latest[Closed] = Latest(1000)  # by lease id
        self.total = 0
        self.cells = 0
        # A session that sleeps is here for as long as someone holds it.
        self._by_key: weakref.WeakValueDictionary[str, LocalSession] = weakref.WeakValueDictionary()
        self._asleep_with_tools: Latest[LocalSession] = Latest()  # no store can hold those
        self._expired: Latest[str] = Latest()  # the reason, by key
        self._settings = settings
        self._warm = warm
        self._store = store
        self._tasks = tasks
        self._observers = observers
        self._hibernator = Hibernator(tasks)
        self._loop = asyncio.get_running_loop()
        self._room_check: asyncio.Handle | None = None
        self._opening: dict[str, asyncio.Future[None]] = {}
        self._beginning: set[str | None] = set()
        self._closed = False

    @contextlib.asynccontextmanager
    async def _key_lock(self, key: str) -> AsyncIterator[None]:
        """Callers that race for one key go one at a time. If the first fails, the next tries."""
        while earlier := self._opening.get(key):
            await settled(earlier, None)
        self._opening[key] = self._loop.create_future()
        try:
            yield
        finally:
            self._opening.pop(key).set_result(None)

    async def get(self, key: str) -> LocalSession | None:
        """The key's session, awake or asleep."""
        known = self._by_key.get(key)
        if not self._store or (known and known.lifecycle.state is not State.SUSPENDED):
            return known
        lease_id = await self._store.record(key).lease_id()
        # A session that is beginning has its key in the store already.
        if lease_id and key not in self._beginning and not self._closed:
            return self._sleeping(key, lease_id)
        return self._by_key.get(key)

    def _sleeping(self, key: str, lease_id: str) -> LocalSession:
        """The handle on what the store holds under this key."""
        known = self._by_key.get(key)
        if known and (known.id == lease_id or known.lifecycle.state is not State.SUSPENDED):
            return known
        if known:  # another pool closed it, and used its key again
            known.end("superseded")
        self._expired.pop(key, None)
        self._by_key[key] = session = self._new(key, lease_id)
        return session

    async def asleep(self) -> list[LocalSession]:
        found = await self._store.sleeping() if self._store else {}
        self._check_open()
        sessions = (self._sleeping(k, id) for k, id in found.items() if k not in self._beginning)
        return [session for session in sessions if session.lifecycle.asleep]

    async def why_gone(self, key: str) -> Closed | None:
        """How the key's last session ended, if nobody closed it."""
        reason = self._expired.get(key)
        if self._store and not reason:
            reason = await self._store.record(key).tombstone()
        if not reason:
            return None
        known_to_callers = reason if reason in ("idle", "lifetime") else "expired"
        return Closed(notices.ending(reason, self._settings), known_to_callers)

    async def lease(self, key: str | None, restore: SavedState | None = None) -> LocalSession:
        deadline = time.monotonic() + self._settings.lease_timeout
        if key is None:
            return await self._open(None, restore, deadline)
        async with self._key_lock(key):
            if not (session := await self.get(key)):
                try:
                    return await self._open(key, restore, deadline)
                except Closed as closed:  # another pool may have stored one while we waited
                    if closed.reason != "superseded" or not (session := await self.get(key)):
                        raise
        if restore:
            raise ValueError(
                "This key has a session already, which a restore would overwrite. "
                "Close it first, or use another key."
            )
        with session.in_use():
            if session.lifecycle.asleep:
                await session.kernel()
        return session

    def _new(self, key: str | None, stored_id: str | None = None) -> LocalSession:
        record = self._store.record(key) if self._store and key else None
        return LocalSession(key, self._settings, self, self._tasks, self, record, stored_id)

    async def _open(
        self, key: str | None, restore: SavedState | None, deadline: float
    ) -> LocalSession:
        started = time.monotonic()
        await self._admit(deadline - started)
        session = self._new(key)
        self._beginning.add(key)
        try:
            await session.begin(restore, self._expired.get(key or ""))
            self._check_open()
        except BaseException:
            session.end()
            self.admission.leave()
            raise
        finally:
            self._beginning.discard(key)
        self._expired.pop(key or "", None)
        self.total += 1
        self._register(session, started)
        session.expiry.start()
        return session

    async def take(self, urgent: bool = False, volume: Volume | None = None) -> Kernel:
        seconds = self._settings.start_timeout
        try:
            return await self._warm.take(seconds, urgent, volume)
        except TimeoutError:
            advice = "The host is starting them too slowly: raise warm or start_timeout."
            raise self._busy(f"no sandbox was ready in {seconds:g} s", advice) from None

    def retire(self, kernel: Kernel, reason: str) -> None:
        self._warm.retire(kernel, reason)

    @property
    def waiting(self) -> int:
        """For a slot, or with one for a sandbox."""
        return self.admission.waiting + self._warm.waiting

    def _check_open(self) -> None:
        if self._closed:
            raise pool_closed()

    async def _admit(self, seconds: float) -> None:
        self._check_open()
        if self._store and not self._room_check:
            self._room_check = self._loop.call_soon(self._make_room)
        try:
            await self.admission.enter(seconds)
        except NoSlot as refusal:
            what = f"no session came free in {self._settings.lease_timeout:g} s"
            if refusal.queue_was_full:
                what = "no session is free, and the queue is full"
            advice = "Close sessions when a conversation ends, or raise max_sessions."
            raise self._busy(what, advice) from None
        if self._closed:
            self.admission.leave()
            raise pool_closed()

    def _make_room(self) -> None:
        self._room_check = None
        if self.admission.waiting:
            keyed = (session for session in self.live if session.key is not None)
            self._hibernator.make_room(keyed, self.admission.waiting)
            self._room_check = self._loop.call_later(ROOM_CHECK_SECONDS, self._make_room)

    def _busy(self, what: str, advice: str) -> PoolBusy:
        taken, slots, waiting = self.admission.taken, self.admission.slots, self.waiting
        failure = str(self._warm.last_failure) if self._warm.last_failure else None
        message = f"{what} ({taken} of {slots} leased, {waiting} waiting). {advice}"
        if failure:
            message += f" The last failure to start a sandbox: {failure}"
        return PoolBusy(message, taken, slots, waiting, failure)

    def _register(self, session: LocalSession, asked_at: float) -> None:
        self.live[session] = None
        if session.key is not None:
            self._by_key[session.key] = session
            self._asleep_with_tools.pop(session.key, None)
        self._observers.emit(Event("lease", session, seconds=time.monotonic() - asked_at))

    async def acquire_slot(self, session: LocalSession) -> None:
        asked_at = time.monotonic()
        await self._admit(self._settings.lease_timeout)
        self._register(session, asked_at)

    def release_slot(self, session: LocalSession, reason: str) -> None:
        del self.live[session]
        if reason == "asleep" and session.key and session.slot.tools.toolbox.specs:
            self._asleep_with_tools.put(session.key, session)
        self.admission.leave()
        self._observers.emit(Event("lease_end", session, reason))

    def cell_ended(self, session: LocalSession, result: Result) -> None:
        self.cells += 1
        self._observers.emit(Event("cell", session, result.status, result.seconds))

    def session_idle(self, session: LocalSession) -> None:
        if self._store and session.key is not None:
            session.expiry.start()  # in case it stays awake
            self._hibernator.suspend(session, insist=True)
        else:
            session.end("idle")

    def session_closed(self, session: LocalSession, closed: Closed) -> None:
        self.endings.put(session.id, closed)
        if session in self.live:
            self.release_slot(session, closed.reason)
        if session.key is not None and self._by_key.get(session.key) is session:
            del self._by_key[session.key]
            self._asleep_with_tools.pop(session.key, None)
            if closed.reason in ("idle", "lifetime"):
                self._expired.put(session.key, closed.reason)

    async def close(self) -> None:
        self._closed = True
        self._warm.size = 0
        self.admission.dismiss()
        if self._store:
            self._store.close()
        for session in list(self.live):
            if session.key is None or not self._store:
                session.end("pool_closed")
        await self._hibernator.close(self.live)
        for session in list(self._by_key.values()):
            session.end("pool_closed")
        self._warm.close()
