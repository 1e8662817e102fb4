"""Lets a quiet tenant's request go before those of a tenant that keeps the event loop busy.

A request takes dozens of turns of the loop, and in each it would wait behind a step of every other.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Iterator

from .tenant import Tenant

BUSY_RATE, QUIET_RATE = 50, 10  # requests in the last second
LONGEST_HOLD = 0.1
LINGER = 0.005  # a lease is followed at once by its first cell


class Precedence:
    """Each hold is followed by as long a time with none, so busy tenants keep half of the time."""

    def __init__(self) -> None:
        self._starts: dict[Tenant, deque[float]] = defaultdict(lambda: deque(maxlen=BUSY_RATE))
        self._busy_until: dict[Tenant, float] = {}
        self._released: asyncio.Event | None = None  # there is one during a hold
        self._timer: asyncio.TimerHandle | None = None
        self._held_at = self._next_hold = 0.0
        self._quiet_requests = 0

    async def turn(self, tenant: Tenant) -> contextlib.AbstractContextManager[None]:
        """Wait for it, and then serve the request within what this returns."""
        now, starts = time.monotonic(), self._starts[tenant]
        starts.append(now)
        if len(starts) == BUSY_RATE and now - starts[0] < 1:
            self._busy_until[tenant] = now + 1
        if now < self._busy_until.get(tenant, 0):
            if self._released:
                await self._released.wait()
            return contextlib.nullcontext()
        is_quiet = len(starts) < QUIET_RATE or now - starts[-QUIET_RATE] >= 1
        may_begin = self._next_hold <= now < max(self._busy_until.values(), default=0)
        if is_quiet and (self._released or may_begin):
            return self._holding()
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _holding(self) -> Iterator[None]:
        if not self._released:
            self._released, self._held_at = asyncio.Event(), time.monotonic()
            self._quiet_requests = 0
        hold = self._released
        self._quiet_requests += 1
        self._release_in(LONGEST_HOLD)
        try:
            yield
        finally:
            if self._released is hold:
                self._quiet_requests -= 1
                if not self._quiet_requests:
                    self._release_in(LINGER)

    def _release_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        left = self._held_at + LONGEST_HOLD - time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(min(seconds, left), self._release)

    def _release(self) -> None:
        assert self._released
        self._released.set()
        self._released = None
        self._next_hold = 2 * time.monotonic() - self._held_at
