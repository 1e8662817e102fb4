"""The slots for sessions, given out first come, first served from a bounded queue."""

from __future__ import annotations

import asyncio
from collections import deque

from ..tasks import settled


class NoSlot(Exception):
    def __init__(self, queue_was_full: bool) -> None:
        self.queue_was_full = queue_was_full


class Admission:
    def __init__(self, slots: int, max_waiting: int) -> None:
        self.slots = slots
        self.taken = 0
        self._max_waiting = max_waiting
        self._waiters: deque[asyncio.Future[None]] = deque()

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    async def enter(self, seconds: float) -> None:
        # A slot that comes free goes straight to a waiter, so nobody can overtake the queue.
        if self.taken < self.slots:
            self.taken += 1
            return
        if len(self._waiters) >= self._max_waiting:
            raise NoSlot(queue_was_full=True)
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        try:
            if not await settled(waiter, seconds):
                raise NoSlot(queue_was_full=False)
        except BaseException:
            if waiter.done():
                self.leave()  # cancelled after it was chosen
            else:
                self._waiters.remove(waiter)
            raise

    def leave(self) -> None:
        if self._waiters:
            self._waiters.popleft().set_result(None)
        else:
            self.taken -= 1

    def dismiss(self) -> None:
        """Let every waiter in, to find that the pool has closed."""
        while self._waiters:
            self.taken += 1
            self.leave()
