"""A small event loop. Importing asyncio would double the supervisor's memory and start time."""

from __future__ import annotations

import select
import time
from collections.abc import Callable

Action = Callable[[], None]


class Reactor:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._handlers: dict[int, Action] = {}
        self._timers: dict[Action, float] = {}

    def watch(self, fd: int, handler: Action, events: int = select.POLLIN) -> None:
        self._handlers[fd] = handler
        self._poll.register(fd, events)

    def watches(self, fd: int) -> bool:
        return fd in self._handlers

    def ignore(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poll.unregister(fd)

    def after(self, seconds: float, action: Action) -> None:
        """An action has one timer; this moves it."""
        self._timers[action] = time.monotonic() + seconds

    def is_due(self, action: Action) -> bool:
        return action in self._timers

    def cancel(self, action: Action) -> None:
        self._timers.pop(action, None)

    def run(self) -> None:
        while True:
            wait = None
            if self._timers:
                wait = max(min(self._timers.values()) - time.monotonic(), 0) * 1000
            for fd, _ in self._poll.poll(wait):
                if handler := self._handlers.get(fd):
                    handler()
            now = time.monotonic()
            for action in [action for action, due in self._timers.items() if due <= now]:
                if self._timers.pop(action, None) is not None:
                    action()
