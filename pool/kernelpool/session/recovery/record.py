"""What a keyed session needs of the store. A failure of the store is a StoreError."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Literal, NamedTuple, Protocol

from ...arguments import LeaseArguments
from ...config import Settings
from ...kernel.transfer import RangedTransfer
from .. import notices
from ..workspace.content import ContentWriter
from .checkpoint import SavedState

# How the last owner left a key. "asleep": its state is the last that the session had. "awake": the
# owner was killed. "unsaved": a later state could not be written.
Status = Literal["asleep", "awake", "unsaved"]


class StoredLease(NamedTuple):
    """What is known of a sleeping session without loading its state."""

    id: str
    arguments: LeaseArguments


class Stored(NamedTuple):
    state: SavedState | None
    status: Status
    tombstone: str | None = None  # why an earlier state is gone

    def outcome(self, settings: Settings) -> tuple[SavedState | None, str | None]:
        """The state to wake with, and if the session has to begin empty, the reason."""
        state, status = self.state, self.status
        if state and is_too_old(state, settings):
            return None, "stored_lifetime"
        if not state or (state.is_empty and status != "asleep"):
            return state, self.tombstone or ("missing" if status == "asleep" else status)
        if status != "asleep" and notices.ending(status, settings) not in state.notice:
            last_cell = state.history[-1]["code"] if state.history else None
            notice = f"{notices.stale(status, last_cell, settings)} {state.notice}"
            state = replace(state, notice=notice.strip())
        return replace(state, lost=("state", "workspace")) if status == "unsaved" else state, None


def is_too_old(state: SavedState, settings: Settings) -> bool:
    return time.time() - (state.born or math.inf) >= (settings.max_lifetime or math.inf)


class StoredView(RangedTransfer, Protocol):
    """A sleeping session's files. Writing raises SandboxEnded."""

    state: SavedState  # with no bytes of variables or files


class SessionRecord(Protocol):
    """One key. Its calls take effect in order. `lease` is the session's id: if the key has passed
    to another lease, a call raises Closed; and if another pool has it awake, KeyInUse."""

    async def acquire(self, lease: str, *, leave_files: bool = False) -> Stored:
        """Become the key's one owner, and load what it holds.

        With `leave_files`, their bytes stay in the store, to be read while it is the owner.
        """

    def check(self, lease: str) -> None:
        """The owner's. It raises while the key may have passed to another pool."""

    def on_lost(self, lease: str, call: Callable[[], object]) -> None:
        """The owner's. `call` is called once the key is known to have passed to another pool."""

    def writer(self, lease: str) -> ContentWriter:
        """The owner's. It puts files straight into the store, for a later `save` to refer to."""

    async def save(self, lease: str, state: SavedState, *, or_clear: bool = False) -> None:
        """The owner's. With `or_clear`, nothing earlier stays, and it is enough that it goes."""

    async def amend(self, lease: str, arguments: LeaseArguments) -> None:
        """Replace only the stored arguments. The caller need not be the owner."""

    async def copy(self, lease: str) -> Stored | None:
        """A sleeping session's whole state, which any number of pools can read at once. It counts
        as a use, for the store's expiry. None if only waking the session can tell what it holds."""

    async def load_jobs(self, lease: str) -> list[bytes]:
        """The record of each job, in any order. The caller need not be the owner."""

    async def save_job(self, lease: str, id: str, record: bytes | None) -> None:
        """The owner's. None deletes the record."""

    def release(self, lease: str, status: Status | None) -> None:
        """Stop being the owner, in the background. None leaves the key as it was acquired."""

    def delete(self, lease: str, reason: str | None, *, awaited: bool) -> Awaitable[None]:
        """The state and the key. The key's next session is told the `reason`, if there is one.

        Unless it is `awaited`, only the owner's call does anything.
        """

    async def browse(self, lease: str) -> StoredView | None:
        """None if only waking the session can tell what it holds."""
