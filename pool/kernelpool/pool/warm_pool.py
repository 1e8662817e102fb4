"""The warm sandboxes: starting, handing out and destroying them."""

from __future__ import annotations

import asyncio
import copy
import random
from collections import Counter, deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import tenacity

from ..backends.base import Volume
from ..errors import BackendError, KernelPoolError, pool_closed
from ..groups import Group, Groups
from ..kernel import Death, Kernel
from ..tasks import Tasks, log, resolve, settled
from .events import Event, Observers
from .fair_queue import FairQueue

REFILL_DELAY = 0.05  # the new lease's first cell goes before the work of replacing its sandbox
FIRST_BACKOFF = 0.2
LONGEST_BACKOFF = 5.0
ATTEMPTS = 3
RETRY_WINDOW = 10.0  # a start that fails slowly is tried only once more
RECENT_SECONDS = 10.0  # how long a sandbox counts toward its group's recent use


@dataclass(eq=False)
class _Waiter:
    outcome: asyncio.Future[Kernel | KernelPoolError]
    urgent: bool


class WarmPool:
    """A caller waits for the next sandbox that is ready, not for a start of its own.

    Groups take turns. Where there are several, half of the warm sandboxes are withheld from those
    that have lately taken the most, so that a flood from one leaves the others a warm start.
    """

    def __init__(
        self,
        start: Callable[[Volume | None], Coroutine[Any, Any, Kernel]],
        size: int,
        cpus: int,
        groups: Groups,
        tasks: Tasks,
        observers: Observers,
    ) -> None:
        self.size = size
        self.ready: deque[Kernel] = deque()
        self.starting: set[asyncio.Task[Kernel]] = set()
        self.needed = asyncio.Event()  # set while somebody waits for a sandbox
        self.started = 0
        self.failures = 0
        self.last_failure: KernelPoolError | None = None
        self.ends: Counter[str] = Counter()
        self._observers = observers
        self._groups = groups
        self._start = start
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        # Nobody waits for a refill, so it leaves a core to the cells.
        self._most_for_waiters, self._most_for_refill = min(cpus + 1, 8), min(max(cpus - 1, 1), 4)
        self._waiters: FairQueue[_Waiter] = FairQueue()
        self._recent: deque[tuple[float, Group]] = deque(maxlen=256)  # who took one, and when
        self._own_starts: dict[Group, asyncio.Semaphore] = {}
        self._watchers = 0  # callers of `wait_for`
        self._changed: asyncio.Future[None] = self._loop.create_future()
        self._refill: asyncio.TimerHandle | None = None
        self._backoff: asyncio.TimerHandle | None = None
        self._backoff_seconds = 0.0
        self._outages = 0
        self._closed = False

    def waiting(self, group: Group | None = None) -> int:
        return len(list(self._waiters.of(group)))

    async def take(
        self,
        group: Group,
        seconds: float | None,
        urgent: bool = False,
        volume: Volume | None = None,
    ) -> Kernel:
        """Raises TimeoutError if none is ready in time. `urgent` counts within the group."""
        if volume:
            return await self._start_on(volume, group, seconds)
        waiter = _Waiter(self._loop.create_future(), urgent)
        position = sum(each.urgent for each in self._waiters.of(group)) if urgent else None
        self._waiters.add(group, waiter, position)
        self._pause_refill(REFILL_DELAY)
        self._balance()
        try:
            if not await settled(waiter.outcome, seconds):
                raise TimeoutError
        except (asyncio.CancelledError, TimeoutError):
            if not waiter.outcome.done():
                self._waiters.remove(group, waiter)
            elif not isinstance(kernel := waiter.outcome.result(), KernelPoolError):
                self._add(kernel)  # it has run no user code, so it can go back
            raise
        if isinstance(outcome := waiter.outcome.result(), KernelPoolError):
            raise copy.copy(outcome) from outcome.__cause__  # many callers may get the same one
        return outcome

    async def _start_on(self, volume: Volume, group: Group, seconds: float | None) -> Kernel:
        """A running sandbox takes no further mount, so no warm one can serve."""
        few = self._own_starts.setdefault(group, asyncio.Semaphore(self._most_for_waiters))

        async def start() -> Kernel:
            async with few:  # so that one group's replacements cannot crowd out the others' starts
                return await self._start_with_retries(volume)

        starting = self._tasks.spawn(start(), awaited=True)
        try:
            if not await settled(starting, seconds):
                raise TimeoutError
        except (asyncio.CancelledError, TimeoutError):
            starting.cancel()
            await settled(starting, None)
            if not starting.cancelled() and not starting.exception():
                self.started += 1
                self.retire(starting.result(), "unused")
            raise
        self.started += not starting.exception()
        return starting.result()

    async def wait_for(self, count: int) -> None:
        """Until `count` are ready. A start that fails for good meanwhile is raised."""
        outages = self._outages
        self._watchers += 1
        try:
            self._balance()
            while len(self.ready) < count:
                if self._closed:
                    raise pool_closed()
                if self._outages > outages and self.last_failure:
                    raise self.last_failure
                await settled(self._changed, None)
        finally:
            self._watchers -= 1
            self._balance()

    def check_ready(self) -> bool:
        """False while starts fail and none is ready. That starts one, as no caller may come to."""
        if self.ready or not self._backoff_seconds:
            return True
        if not (self.starting or self._backoff or self._closed):
            self._begin_start()
        return False

    def retire(self, kernel: Kernel, reason: str) -> None:
        kernel.on_death = None
        kernel.condemn(Death("closed"))
        self.ends[reason] += 1
        self._observers.emit(Event("sandbox_end", None, reason))
        log.debug("sandbox %s ends: %s", kernel.id, reason)
        self._tasks.spawn(kernel.destroy())

    def close(self) -> None:
        self._closed = True
        for pending in (self._refill, self._backoff, *self.starting):
            if pending:
                pending.cancel()
        while self.ready:
            self.retire(self.ready.pop(), "pool_closed")
        self._balance()

    def _balance(self) -> None:
        """Match waiters with sandboxes, and start what is missing. It never awaits."""
        while self.ready and (groups := self._entitled()):
            kernel = self.ready.popleft()
            if kernel.alive:
                kernel.on_death = None
                group = min(groups, key=self._waiters.last_turn)
                self._recent.append((self._loop.time(), group))
                self._waiters.serve(group).outcome.set_result(kernel)
            else:
                self.retire(kernel, "died_warm")
        if self._closed:
            while self._waiters:
                self._fail_one(pool_closed())
        elif self._backoff and self.last_failure:
            while len(self._waiters) > len(self.starting):
                self._fail_one(self.last_failure)
        else:
            missing = 0 if self._refill else self.size - len(self.ready)
            wanted = max(
                min(len(self._waiters), self._most_for_waiters),
                min(len(self._waiters) + missing, self._most_for_refill),
            )
            while len(self.starting) < wanted:
                self._begin_start()
        (self.needed.set if self._waiters or self._watchers else self.needed.clear)()
        resolve(self._changed, None)
        self._changed = self._loop.create_future()

    def _begin_start(self) -> None:
        task = self._tasks.spawn(self._start_with_retries(), awaited=True)
        task.add_done_callback(self._on_started)
        self.starting.add(task)

    async def _start_with_retries(self, volume: Volume | None = None) -> Kernel:
        """One failure fails no waiter. The first sandbox gets no retry: it tests the settings."""
        slow = tenacity.stop_after_attempt(2) & tenacity.stop_after_delay(RETRY_WINDOW)
        retrying = tenacity.AsyncRetrying(
            stop=tenacity.stop_after_attempt(ATTEMPTS if self.started else 1) | slow,
            wait=tenacity.wait_random_exponential(FIRST_BACKOFF / 2),
            retry=tenacity.retry_if_exception_type(Exception),
            sleep=asyncio.sleep,
            reraise=True,
        )
        return await retrying(self._start_once, volume)

    async def _start_once(self, volume: Volume | None) -> Kernel:
        try:
            kernel = await self._start(volume)
        except BackendError as error:
            raise self._count_failure(error) from error.__cause__
        except Exception as error:
            raise self._count_failure(
                BackendError(f"A sandbox could not start: {error!r}")
            ) from error
        if not kernel.alive:
            self.retire(kernel, "died_warm")
            message = "A sandbox died as soon as it was ready. Check `setup`."
            raise self._count_failure(BackendError(message))
        return kernel

    def _count_failure(self, error: BackendError) -> BackendError:
        self.failures += 1
        self.last_failure = error
        log.info("a sandbox could not start: %s", error)
        return error

    def _entitled(self) -> list[Group]:
        """The waiting groups that may have one of the sandboxes that are ready."""
        groups, reserve = list(self._waiters.queues), self.size // 2
        if not self._groups.several or len(self.ready) > reserve or self._backoff:
            return groups
        since = self._loop.time() - RECENT_SECONDS
        taken = Counter(group for when, group in self._recent if when > since)
        most = max(taken.values(), default=0)
        return [g for g in groups if taken[g] < self.size - reserve or 2 * taken[g] <= most]

    def _fail_one(self, error: KernelPoolError) -> None:
        group = self._waiters.longest()
        self._waiters.remove(group, self._waiters.queues[group][-1]).outcome.set_result(error)

    def _on_started(self, task: asyncio.Task[Kernel]) -> None:
        self.starting.discard(task)
        if task.cancelled():
            return
        if task.exception():
            self._back_off()
            return
        self.started += 1
        self._backoff_seconds = 0.0
        self._end_backoff(balance=False)
        self._add(task.result())

    def _add(self, kernel: Kernel) -> None:
        if self._closed:
            self.retire(kernel, "pool_closed")
        elif not kernel.alive:
            self.retire(kernel, "died_warm")
        elif len(self.ready) >= self.size and not self._waiters:
            self.retire(kernel, "unused")
        else:
            kernel.on_death = self._on_warm_death
            self.ready.append(kernel)
        self._balance()

    def _on_warm_death(self, kernel: Kernel) -> None:
        self.ready.remove(kernel)
        self.retire(kernel, "died_warm")
        self._pause_refill(FIRST_BACKOFF)

    def _back_off(self) -> None:
        """The engine is down. Until the next try, callers fail at once."""
        self._outages += 1
        self._end_backoff(balance=False)
        self._backoff_seconds = min(self._backoff_seconds * 2 or FIRST_BACKOFF, LONGEST_BACKOFF)
        if not self._closed:
            seconds = self._backoff_seconds * random.uniform(0.5, 1)
            self._backoff = self._loop.call_later(seconds, self._end_backoff)
        self._balance()

    def _end_backoff(self, balance: bool = True) -> None:
        if self._backoff:
            self._backoff.cancel()
        self._backoff = None
        if balance:
            self._balance()

    def _pause_refill(self, seconds: float) -> None:
        if not self._refill and not self._closed:
            self._refill = self._loop.call_later(seconds, self._resume_refill)

    def _resume_refill(self) -> None:
        self._refill = None
        self._balance()
