"""A session's states and transitions, with no I/O. docs/reference/architecture.md draws them."""

from __future__ import annotations

from enum import Enum

from ..errors import Closed


class State(Enum):
    ACTIVE = "active"  # it has a slot in the pool, and a sandbox
    REPLACING = "replacing"  # it has a slot, and needs a sandbox: its first, or the next
    SUSPENDING = "suspending"  # it is being saved to the store, and still has what it had
    SUSPENDED = "suspended"  # it is in the store, with no slot
    RESUMING = "resuming"  # it is being read from the store, or waits for a slot
    CLOSED = "closed"


class Trigger(Enum):
    HAS_SANDBOX = "has a sandbox"
    NEEDS_SANDBOX = "needs a sandbox"
    SUSPEND = "suspend"
    SAVED = "saved"
    RESUME = "resume"
    LOADED = "loaded"
    RESUME_FAILED = "resume failed"
    CLOSE = "close"


TRANSITIONS: dict[State, dict[Trigger, State]] = {
    State.ACTIVE: {
        Trigger.NEEDS_SANDBOX: State.REPLACING,
        Trigger.SUSPEND: State.SUSPENDING,
        Trigger.CLOSE: State.CLOSED,
    },
    State.REPLACING: {
        Trigger.HAS_SANDBOX: State.ACTIVE,
        Trigger.NEEDS_SANDBOX: State.REPLACING,
        Trigger.SUSPEND: State.SUSPENDING,
        Trigger.CLOSE: State.CLOSED,
    },
    State.SUSPENDING: {
        Trigger.SAVED: State.SUSPENDED,
        # A call came, the save failed, or the sandbox ended meanwhile: the session stays awake.
        Trigger.HAS_SANDBOX: State.ACTIVE,
        Trigger.NEEDS_SANDBOX: State.REPLACING,
        Trigger.CLOSE: State.CLOSED,
    },
    State.SUSPENDED: {Trigger.RESUME: State.RESUMING, Trigger.CLOSE: State.CLOSED},
    State.RESUMING: {
        Trigger.LOADED: State.REPLACING,
        Trigger.RESUME_FAILED: State.SUSPENDED,
        Trigger.CLOSE: State.CLOSED,
    },
    State.CLOSED: {},
}


class Lifecycle:
    def __init__(self, state: State) -> None:
        self.state = state
        self.closed: Closed | None = None  # why, in the state CLOSED

    @property
    def asleep(self) -> bool:
        return self.state in (State.SUSPENDED, State.RESUMING)

    def fire(self, trigger: Trigger) -> None:
        if trigger not in TRANSITIONS[self.state]:
            raise RuntimeError(f"A session that is {self.state.value} got {trigger.value!r}.")
        self.state = TRANSITIONS[self.state][trigger]

    def close(self, why: Closed) -> None:
        self.fire(Trigger.CLOSE)
        self.closed = why

    def check_open(self) -> None:
        if self.closed:
            raise Closed(str(self.closed), self.closed.reason)
