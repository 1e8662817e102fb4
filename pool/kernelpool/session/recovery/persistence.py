"""One keyed session's reads and writes of the store."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace

from ...arguments import LeaseArguments
from ...config import Settings
from ...errors import Closed, StoreError
from ...result import Result
from ...tasks import log
from .. import notices
from ..lifecycle import Lifecycle
from .capture import Capture
from .checkpoint import SavedState
from .record import SessionRecord, Status, Stored, StoredView, is_too_old


class Persistence:
    """`lock` is held from taking a state until it is in the store, so none overtakes a later."""

    def __init__(
        self,
        record: SessionRecord,
        lease: str,
        lifecycle: Lifecycle,
        capture: Capture,
        lock: asyncio.Lock,
        settings: Settings,
        end: Callable[[str], None],
    ) -> None:
        self._record, self._lease = record, lease
        self._lifecycle = lifecycle
        self._capture = capture
        self._lock = lock
        self._settings = settings
        self._end = end
        self._has_state = False
        capture.store_writer = lambda: record.writer(lease)

    async def acquire(self) -> Stored:
        stored = await self._record.acquire(
            self._lease, leave_files=bool(self._settings.limits.disk)
        )
        self._has_state = bool(stored.state and not stored.state.is_empty)
        return stored

    def watch(self) -> None:
        """End the session if its key passes to another pool."""
        self._record.on_lost(self._lease, lambda: self._end("moved"))

    def check(self) -> None:
        self._record.check(self._lease)

    def checked(self, result: Result) -> Result:
        """What has run gets its result, but that must not say `kept` of what another pool has."""
        try:
            if not self._lifecycle.closed:
                self.check()
        except StoreError as error:
            notice = f"{result.notice or ''} {notices.cut_off(error.why)}".lstrip()
            return replace(result, state="lost", workspace="lost", notice=notice)
        return result

    async def browse(self) -> StoredView | None:
        view = await self._record.browse(self._lease)
        return view if view and not is_too_old(view.state, self._settings) else None

    async def copy(self) -> SavedState | None:
        stored = await self._record.copy(self._lease)
        return stored.outcome(self._settings)[0] if stored else None

    async def amend(self, arguments: LeaseArguments) -> None:
        await self._record.amend(self._lease, arguments)

    async def save(self, state: SavedState, *, or_clear: bool = False) -> None:
        """The caller has the lock."""
        self._lifecycle.check_open()
        try:
            await self._record.save(self._lease, state, or_clear=or_clear)
        except Closed as closed:  # a deletion that missed its deadline has gone through after all
            self._end(closed.reason)
            raise
        self._has_state = not state.is_empty

    async def save_fresh_start(self) -> None:
        """So that the store knows this lease, and holds no state that has ended."""
        async with self._lock:
            if not (self._lifecycle.closed or self._lifecycle.asleep):
                await self.save(self._capture.held(), or_clear=True)

    async def save_to_sleep(self, insist: bool, last: bool, wanted: Callable[[], bool]) -> Status:
        """How to leave the key. The caller has the turn. `insist` and `last` are as for Capture."""
        if not wanted():
            return "awake"
        state = await self._capture.to_sleep(insist=insist, last=last)
        if state.is_empty and "workspace" in state.lost and self._has_state:
            log.warning("a session's sandbox has ended, so the store keeps its earlier state")
            return "unsaved"
        async with self._lock:
            if wanted():  # else a file call may have saved a later state
                await self.save(state)
        return "asleep"

    async def load_jobs(self) -> list[bytes]:
        return await self._record.load_jobs(self._lease)

    async def save_job(self, id: str, record: bytes | None) -> None:
        await self._record.save_job(self._lease, id, record)

    def release(self, status: Status | None) -> None:
        self._record.release(self._lease, status)

    async def delete(self) -> None:
        await self._record.delete(self._lease, None, awaited=True)

    def session_ended(self, reason: str, *, asleep: bool) -> None:
        """Its stored state goes in the background, unless the session goes on in another pool."""
        if reason in ("pool_closed", "moved"):
            self.release(None if asleep else "awake")
        else:  # after `delete` too: a call that woke it meanwhile has taken the key again
            told = reason if reason == "lifetime" else None
            self._record.delete(self._lease, told, awaited=False)
