"""The slots for sessions, bounded in number and in memory, and given out fairly among groups.

Within a group it is first come, first served. The group that would then hold the least memory goes
next. If its request does not fit yet, nobody passes it, so small ones cannot starve a large one.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from ..errors import BusyLimit
from ..groups import Group
from ..tasks import settled
from .fair_queue import FairQueue

MOST_OVERTAKEN = 8  # then a request goes next, if it lacks only what those others took


class NoSlot(Exception):
    def __init__(self, limit: BusyLimit, *, waited: bool) -> None:
        self.limit, self.waited = limit, waited


@dataclass(frozen=True, eq=False)
class Slot:
    group: Group
    profile: str
    memory: int


@dataclass(eq=False)
class _Waiter:
    slot: Slot
    admitted: asyncio.Future[bool]
    overtaken: int = 0
    overtakers: list[Slot] = field(default_factory=list)  # those that may still be held


class Admission:
    def __init__(self, slots: int, max_memory: int, max_waiting: int) -> None:
        self.slots, self.max_memory = slots, max_memory
        self.memory = 0
        self._max_waiting = max_waiting
        self._held: set[Slot] = set()
        self._waiters: FairQueue[_Waiter] = FairQueue()

    @property
    def taken(self) -> int:
        return len(self._held)

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    def wanted(self, group: Group | None) -> list[Slot]:
        return [waiter.slot for waiter in self._waiters.of(group)]

    async def enter(self, slot: Slot, seconds: float) -> None:
        waiter = _Waiter(slot, asyncio.get_running_loop().create_future())
        self._waiters.add(slot.group, waiter)
        self.serve()
        if self.waiting > self._max_waiting:
            self._shed(slot.group)
        try:
            if not await settled(waiter.admitted, seconds):
                # With no limit in its own way, it was behind a request that needs more memory.
                raise NoSlot(self._limit(slot) or "memory", waited=True)
        except BaseException:
            if not waiter.admitted.done():
                self._waiters.remove(slot.group, waiter)
                self.serve()  # those behind it may fit
            elif waiter.admitted.result():
                self.leave(slot)  # cancelled after it was chosen
            raise
        if not waiter.admitted.result():
            raise NoSlot("tenant" if slot.group.is_full else "queue", waited=False)

    def leave(self, slot: Slot) -> None:
        self._count(slot, -1)
        self.serve()

    def move(self, slot: Slot, group: Group) -> Slot:
        """Count a slot that is held as another group's, even if that one is full."""
        self._count(slot, -1)
        self._count(moved := replace(slot, group=group), +1)
        return moved

    def serve(self) -> None:
        """A slot that comes free goes straight to a waiter, so nobody can overtake the queue."""
        while firsts := [q[0] for group, q in self._waiters.queues.items() if not group.is_full]:
            chosen = min(firsts, key=self._rank)
            if self._limit(chosen.slot):
                return
            for waiter in firsts:
                waiter.overtaken += 1
                waiter.overtakers = [
                    *filter(self._held.__contains__, waiter.overtakers),
                    chosen.slot,
                ]
            self._admit(chosen.slot.group)

    def dismiss(self) -> None:
        """Let every waiter in, to find that the pool has closed."""
        while self._waiters:
            self._admit(self._waiters.longest())

    def to_free(
        self, idle: Iterable[Slot], long_idle: Collection[Slot], leaving: Iterable[Slot]
    ) -> list[Slot]:
        """Which of the `idle` slots the waiters need, beside those that are `leaving` already.

        A waiter takes from the group that holds the most, and there the first of `idle`. It takes
        none but the `long_idle` from a group that holds no more than its own.
        """
        spare, chosen = list(idle), []
        queues = {group: deque(queue) for group, queue in self._waiters.queues.items()}
        supposed: list[tuple[Slot, int]] = []

        def suppose(slot: Slot, sign: int) -> None:
            self._count(slot, sign)
            supposed.append((slot, sign))

        def may_take(group: Group, slot: Slot) -> bool:
            has_claim = slot.group.memory > group.memory or slot in long_idle
            return slot.group is group or (has_claim and not group.is_full)

        for slot in leaving:
            suppose(slot, -1)
        while queues and spare:
            wanted = min((queue[0] for queue in queues.values()), key=self._rank).slot
            group = wanted.group
            while self._limit(wanted) and (options := [s for s in spare if may_take(group, s)]):
                chosen.append(max(options, key=lambda slot: slot.group.memory))
                spare.remove(chosen[-1])
                suppose(chosen[-1], -1)
            queues[group].popleft()
            if self._limit(wanted):
                queues[group].clear()
            else:
                suppose(wanted, +1)
            if not queues[group]:
                del queues[group]
        for slot, sign in reversed(supposed):
            self._count(slot, -sign)
        return chosen

    def _rank(self, waiter: _Waiter) -> tuple[int, int]:
        slot, group = waiter.slot, waiter.slot.group
        share = group.memory + slot.memory
        if waiter.overtaken >= MOST_OVERTAKEN:
            # A request that could not fit even then must not hold up the smaller groups.
            taken = sum(each.memory for each in waiter.overtakers if each in self._held)
            share = 0 if self.memory - taken + slot.memory <= self.max_memory else share
        return share, self._waiters.last_turn(group)

    def _limit(self, slot: Slot) -> BusyLimit | None:
        """What keeps it from being given out now."""
        if slot.group.is_full:
            return "tenant"
        if self.taken >= self.slots:
            return "pool"
        return "memory" if self.memory + slot.memory > self.max_memory else None

    def _admit(self, group: Group) -> None:
        waiter = self._waiters.serve(group)
        self._count(waiter.slot, +1)
        waiter.admitted.set_result(True)

    def _shed(self, newcomer: Group) -> None:
        """The queue is too long. One group must not be able to fill it for the others."""
        queues, group = self._waiters.queues, self._waiters.longest()
        if len(queues.get(newcomer, ())) == len(queues[group]):
            group = newcomer
        self._waiters.remove(group, queues[group][-1]).admitted.set_result(False)
        self.serve()

    def _count(self, slot: Slot, sign: int) -> None:
        (self._held.add if sign > 0 else self._held.remove)(slot)
        self.memory += sign * slot.memory
        slot.group.leased += sign
        slot.group.memory += sign * slot.memory
