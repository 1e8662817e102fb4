"""Waiters, in a queue for each group."""

from __future__ import annotations

import itertools
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

from ..groups import Group

T = TypeVar("T")


class FairQueue(Generic[T]):
    def __init__(self) -> None:
        self.queues: dict[Group, deque[T]] = {}  # none is empty
        self._turns = itertools.count(1)
        self._last_turn: weakref.WeakKeyDictionary[Group, int] = weakref.WeakKeyDictionary()

    def __len__(self) -> int:
        return sum(map(len, self.queues.values()))

    def of(self, group: Group | None) -> Iterator[T]:
        """The group's waiters, or for None all of them."""
        queues = [self.queues.get(group, ())] if group else self.queues.values()
        return itertools.chain.from_iterable(queues)

    def add(self, group: Group, waiter: T, position: int | None = None) -> None:
        queue = self.queues.setdefault(group, deque())
        queue.insert(len(queue) if position is None else position, waiter)
        group.waiting += 1

    def remove(self, group: Group, waiter: T) -> T:
        self.queues[group].remove(waiter)
        group.waiting -= 1
        if not self.queues[group]:
            del self.queues[group]
        return waiter

    def serve(self, group: Group) -> T:
        """Remove its first waiter, as the group's turn."""
        self._last_turn[group] = next(self._turns)
        return self.remove(group, self.queues[group][0])

    def last_turn(self, group: Group) -> int:
        """Serving the group for which this is lowest gives round robin."""
        return self._last_turn.get(group, 0)

    def longest(self) -> Group:
        return max(self.queues, key=lambda group: len(self.queues[group]))
