"""The clock that ends a lease which is idle, or too old."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator

from ..config import Settings
from ..tasks import resolve


class Expiry:
    """One timer, moved only when it fires, so that a call costs no more than a clock reading."""

    def __init__(self, settings: Settings, on_expiry: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._idle_seconds = settings.idle_timeout or math.inf
        self._lifetime = settings.max_lifetime or math.inf
        self._on_expiry = on_expiry
        self._end_of_life = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self.calls = 0
        self._unused: asyncio.Future[None] | None = None
        self.last_used = self._loop.time()
        self.born = time.time()

    def start(self, born: float | None = None) -> None:
        """`born` is when the lease began, by the wall clock, which goes on over a restart."""
        self.cancel()
        self.born = self.born if born is None else born
        self._end_of_life = self._loop.time() + self._lifetime - (time.time() - self.born)
        self.touch()
        self._arm(self.last_used + self._idle_seconds)

    def touch(self) -> None:
        self.last_used = self._loop.time()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self.calls += 1
        try:
            yield
        finally:
            self.calls -= 1
            self.touch()
            if self._unused and not self.calls:
                resolve(self._unused, None)

    async def until_unused(self) -> None:
        while self.calls:
            self._unused = self._loop.create_future()
            await self._unused

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _arm(self, idle_at: float) -> None:
        if (due := min(idle_at, self._end_of_life)) < math.inf:
            self._timer = self._loop.call_at(due, self._check)

    def _check(self) -> None:
        now = self._loop.time()
        idle_at = (now if self.calls else self.last_used) + self._idle_seconds
        if now >= self._end_of_life:
            self._on_expiry("lifetime")
        elif now >= idle_at:
            self._on_expiry("idle")
        else:
            self._arm(idle_at)
