"""Who holds a session: the keys, the queue for a place, and the end of each lease."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import AsyncIterator

from ..config import Settings
from ..errors import Closed, PoolBusy
from ..result import Result
from ..session import AsyncSession
from ..session.checkpoint import State
from ..session.notices import Loss
from ..tasks import Tasks, settled
from .admission import Admission, NoPlace
from .dormitory import DROPPED, Dormitory
from .events import Event, Observers
from .stock import Stock
from .store import Store

REMEMBERED_KEYS = 10_000
ROOM_CHECK_SECONDS = 0.05


class Leases:
    def __init__(
        self,
        settings: Settings,
        places: int,
        image: str,
        stock: Stock,
        store: Store | None,
        tasks: Tasks,
        observers: Observers,
    ) -> None:
        self.admission = Admission(places, settings.max_waiting)
        self.image = image
        self.live: dict[AsyncSession, None] = {}  # the ones that hold a place
        self.total = 0
        self.cells = 0
        self._by_key: dict[str, AsyncSession] = {}
        self._settings = settings
        self._stock = stock
        self._tasks = tasks
        self._observers = observers
        self._dormitory = Dormitory(store, settings, self, tasks) if store else None
        self._room_check: asyncio.Handle | None = None
        self._claims: dict[str, asyncio.Future[None]] = {}
        self._expired: OrderedDict[str, str] = OrderedDict()  # with the story of each one's end
        self._closed = False

    @contextlib.asynccontextmanager
    async def _claim(self, key: str) -> AsyncIterator[None]:
        """Callers that race for one key go one at a time. If the first fails, the next tries."""
        while claim := self._claims.get(key):
            await settled(claim, None)
        self._claims[key] = asyncio.get_running_loop().create_future()
        try:
            yield
        finally:
            self._claims.pop(key).set_result(None)

    def _known(self, key: str) -> AsyncSession | None:
        asleep = self._dormitory.handles.get(key) if self._dormitory else None
        return self._by_key.get(key) or asleep

    async def get(self, key: str) -> AsyncSession | None:
        """The key's session, awake or asleep."""
        dormitory = self._dormitory
        stored = dormitory and not self._known(key) and await dormitory.holds(key)
        if session := self._known(key):
            return session
        if dormitory and stored and not self._closed:
            dormitory.lay_down(session := self._new(key), key)
        return session

    async def lease(self, key: str | None, restore: State | None = None) -> AsyncSession:
        deadline = time.monotonic() + self._settings.lease_timeout
        if key is None:
            return await self._open(None, restore, deadline)
        async with self._claim(key):
            if not (session := await self.get(key)):
                return await self._open(key, restore, deadline)
        if restore:
            raise ValueError(
                "This key has a session already, which a restore would overwrite. "
                "Close it first, or use another key."
            )
        with session._in_use():
            if session._seat.wake:
                await session._seat.live()
        return session

    def _new(self, key: str | None) -> AsyncSession:
        return AsyncSession(key, self._settings, self._stock, self._tasks, self)

    async def _open(self, key: str | None, restore: State | None, deadline: float) -> AsyncSession:
        started = time.monotonic()
        await self.admit(deadline)
        session = self._new(key)
        try:
            dropped = key and self._dormitory and await self._dormitory.was_dropped(key)
            if restore:
                session._inherit(restore)
                await session._seat.live()
            else:
                session._seat.occupy(await self._stock.take())
            self._check_open()
        except BaseException:
            session._seat.close(_closed())
            self.admission.leave()
            raise
        story = self._expired.pop(key or "", DROPPED if dropped else None)
        if story and not restore:
            session._seat.tell(Loss(story))
        self.total += 1
        self.seat(session, time.monotonic() - started)
        session._expiry.start(time.time())
        return session

    def _check_open(self) -> None:
        if self._closed:
            raise _closed()

    async def admit(self, deadline: float | None = None) -> None:
        self._check_open()
        seconds = self._settings.lease_timeout if deadline is None else deadline - time.monotonic()
        if self._dormitory and not self._room_check:
            self._room_check = asyncio.get_running_loop().call_soon(self._make_room)
        try:
            await self.admission.enter(seconds)
        except NoPlace as refusal:
            raise self._busy(refusal) from None
        if self._closed:
            self.admission.leave()
            raise _closed()

    def _make_room(self) -> None:
        self._room_check = None
        if self._dormitory and self.admission.waiting:
            self._dormitory.make_room(self._by_key.values(), self.admission.waiting)
            loop = asyncio.get_running_loop()
            self._room_check = loop.call_later(ROOM_CHECK_SECONDS, self._make_room)

    def _busy(self, refusal: NoPlace) -> PoolBusy:
        taken, places, waiting = self.admission.taken, self.admission.places, self.admission.waiting
        what = f"no session came free in {self._settings.lease_timeout:g} s"
        if refusal.queue_was_full:
            what = "no session is free, and the queue is full"
        failure = str(self._stock.last_failure) if self._stock.last_failure else None
        message = (
            f"{what} ({taken} of {places} leased, {waiting} waiting). "
            "Close sessions when a conversation ends, or raise max_sessions."
        )
        if failure:
            message += f" The last failure to start a sandbox: {failure}"
        return PoolBusy(message, taken, places, waiting, failure)

    def seat(self, session: AsyncSession, waited: float) -> None:
        self.live[session] = None
        if session.key is not None:
            self._by_key[session.key] = session
        self._observers.emit(Event("lease", session, seconds=waited))

    def unseat(self, session: AsyncSession, reason: str) -> None:
        del self.live[session]
        if session.key is not None:
            del self._by_key[session.key]
        self.admission.leave()
        self._observers.emit(Event("lease_end", session, reason))

    def cell_ended(self, session: AsyncSession, result: Result) -> None:
        self.cells += 1
        self._observers.emit(Event("cell", session, result.status, result.seconds))

    def lease_idle(self, session: AsyncSession) -> None:
        if self._dormitory and session.key is not None:
            self._dormitory.on_idle(session)
        else:
            session._end("idle")

    def lease_ended(self, session: AsyncSession, closed: Closed) -> asyncio.Task[None] | None:
        if session in self.live:
            self.unseat(session, closed.reason)
        if session.key is None or closed.reason == "pool_closed":
            return None
        if closed.reason in ("idle", "lifetime"):
            self._expired[session.key] = str(closed)
            if len(self._expired) > REMEMBERED_KEYS:
                self._expired.popitem(last=False)
        return self._dormitory.delete(session.key) if self._dormitory else None

    async def close(self) -> None:
        self._closed = True
        self._stock.warm = 0
        self.admission.dismiss()
        for session in list(self.live):
            if session.key is None or not self._dormitory:
                session._end("pool_closed")
        if self._dormitory:
            await self._dormitory.close(self.live)
            for session in [*self.live, *self._dormitory.handles.values()]:
                session._end("pool_closed")
        self._stock.close()


def _closed() -> Closed:
    return Closed("The pool was closed.", "pool_closed")
