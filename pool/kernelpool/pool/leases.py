"""Who holds a session: the keys, the queue for a place, and the end of each lease."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict

from ..config import Settings
from ..errors import Closed, PoolBusy
from ..result import Result
from ..session import AsyncSession
from ..session.notices import Loss
from ..tasks import Tasks, settled
from .admission import Admission, NoPlace
from .stock import Stock

REMEMBERED_KEYS = 10_000


class Leases:
    def __init__(self, settings: Settings, places: int, stock: Stock, tasks: Tasks) -> None:
        self.admission = Admission(places, settings.max_waiting)
        self.live: dict[AsyncSession, None] = {}
        self.by_key: dict[str, AsyncSession] = {}
        self.total = 0
        self.cells = 0
        self._settings = settings
        self._stock = stock
        self._tasks = tasks
        self._opening: dict[str, asyncio.Future[None]] = {}
        self._expired: OrderedDict[str, str] = OrderedDict()  # with the story of each one's end
        self._closed = False

    async def lease(self, key: str | None) -> AsyncSession:
        deadline = time.monotonic() + self._settings.lease_timeout
        if key is None:
            return await self._open(None, deadline)
        # Callers that race for one key wait for the first. If it fails, the next one tries.
        while opening := self._opening.get(key):
            await settled(opening, None)
        if session := self.by_key.get(key):
            session._expiry.touch()
            return session
        self._opening[key] = asyncio.get_running_loop().create_future()
        try:
            return await self._open(key, deadline)
        finally:
            self._opening.pop(key).set_result(None)

    async def _open(self, key: str | None, deadline: float) -> AsyncSession:
        try:
            await self.admission.enter(deadline - time.monotonic())
        except NoPlace as refusal:
            raise self._busy(refusal) from None
        try:
            kernel = await self._stock.take()
            if self._closed:
                self._stock.retire(kernel, "pool_closed")
                raise Closed("The pool was closed.", "pool_closed")
        except BaseException:
            self.admission.leave()
            raise
        session = AsyncSession(key, kernel, self._settings, self._stock, self._tasks, self)
        self.total += 1
        self.live[session] = None
        if key is not None:
            self.by_key[key] = session
            if story := self._expired.pop(key, None):
                session._seat.tell(Loss(story))
        return session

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

    def cell_ended(self, session: AsyncSession, result: Result) -> None:
        self.cells += 1

    def lease_ended(self, session: AsyncSession, closed: Closed) -> None:
        del self.live[session]
        self.admission.leave()
        if session.key is not None:
            del self.by_key[session.key]
            if closed.reason in ("idle", "lifetime"):
                self._expired[session.key] = str(closed)
                if len(self._expired) > REMEMBERED_KEYS:
                    self._expired.popitem(last=False)

    def close(self) -> None:
        self._closed = True
        self._stock.close()
        self.admission.dismiss()
        for session in list(self.live):
            session._end("pool_closed")
