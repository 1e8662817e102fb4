"""The store, for the event loop. Each key's work runs in order, with a deadline, on a thread."""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ..arguments import LeaseArguments
from ..backends.threads import in_daemon_thread
from ..config import Settings, is_bucket
from ..errors import Closed, KeyInUse, StoreError, needs_s3
from ..kernel.transfer import SandboxEnded
from ..limits import MIB
from ..session.notices import SUPERSEDED
from ..session.recovery.checkpoint import SavedState
from ..session.recovery.record import Status, Stored, StoredLease
from ..tasks import Tasks, log, settled, within
from .content import Read, StoredBlob, keeping_last
from .folder import Folder
from .head import Contents, Head, home_of, read
from .manifest import Ref
from .reader import StoredSession
from .storage import Claim, Storage
from .writer import StoreWriter

T = TypeVar("T")

ANSWER_SECONDS = 30.0
SECONDS_PER_BYTE = 1 / (2 * MIB)
LIST_SECONDS = 300.0
TIDY_SECONDS = 3600.0


def create_storage(settings: Settings) -> Storage:
    """One that is not yet open."""
    if not is_bucket(settings.store):
        return Folder(settings)
    with needs_s3():
        from .bucket import Bucket
    return Bucket(settings)


class Store:
    def __init__(self, settings: Settings, tasks: Tasks) -> None:
        self.storage = create_storage(settings)
        self.renew_seconds = min(3600.0, (settings.store_expiry or 3600.0) / 10)
        self.tag = ""  # begins the lease ids of sessions with no key, so that replicas find them
        self.releases: set[asyncio.Future[None]] = set()  # under way
        self._tasks = tasks
        self._records: weakref.WeakValueDictionary[str, Record] = weakref.WeakValueDictionary()
        self._tidying: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self.call(self.storage.open, "opened", ANSWER_SECONDS)
        self._tidying = self._tasks.spawn(self._tidy())

    async def _tidy(self) -> None:
        while True:
            try:
                await self.call(self.storage.tidy, "cleaned up", TIDY_SECONDS)
            except StoreError as error:
                log.warning("%s", error)
            await asyncio.sleep(TIDY_SECONDS)

    def close(self) -> None:
        self.storage.closed = True
        if self._tidying:
            self._tidying.cancel()

    async def leave(self) -> None:
        """After `close`, once the sessions' last writes have ended."""
        with contextlib.suppress(StoreError):
            await self.call(self.storage.leave, "closed", ANSWER_SECONDS)

    def record(self, key: str) -> Record:
        return self._records.setdefault(key, Record(self, key, self._tasks))

    async def sleeping(self) -> dict[str, StoredLease]:
        """The leases, by key. A format 1 state does not hold its key, so it is left out."""

        def job() -> dict[str, StoredLease]:
            found = {h.manifest.key: _lease_of(h) for h in self.storage.heads() if h.manifest}
            return {key: lease for key, lease in found.items() if key}

        if self.releases:  # or a session that has just gone to sleep would be in no list
            await asyncio.wait(self.releases)
        return await self.call(job, "read", LIST_SECONDS)

    async def shared(self, suffix: str) -> dict[str, bytes]:
        """The small files that the store's pools share, by name, if that has this suffix."""
        return await self.call(partial(self.storage.shared, suffix), "read", LIST_SECONDS)

    async def share(self, name: str, data: bytes, *, replace: bool = False) -> bytes:
        """What such a file then holds. Without `replace`, the first to write it wins."""
        job = partial(self.storage.share, name, data, replace=replace)
        return await self.call(job, "written", ANSWER_SECONDS)

    async def call(self, job: Callable[[], T], verb: str, seconds: float) -> T:
        try:
            return await within(in_daemon_thread(job), seconds)
        except (asyncio.TimeoutError, OSError) as error:
            why = getattr(error, "strerror", None) or "it did not answer in time"
            raise self.error(verb, why) from error

    def error(self, verb: str, why: str) -> StoreError:
        storage = self.storage
        failure = StoreError(
            f"The store {storage.name} could not be {verb}: {why}. {storage.advice}"
        )
        failure.why = why
        return failure


class Record:
    """One key. session/recovery/record.py documents what a session calls."""

    def __init__(self, store: Store, key: str, tasks: Tasks) -> None:
        self._store, self._storage, self._key, self._tasks = store, store.storage, key, tasks
        self._home = home_of(key)
        self._claim: Claim | None = None
        self._owner = ""  # the lease that has the claim
        self._size = 0  # of what is stored, for the deadlines
        self._last: asyncio.Task[Any] | None = None
        self._busy = threading.Lock()  # a job that missed its deadline may still be running

    def _queue(
        self, job: Callable[[], T], verb: str, size: int = 0, awaited: bool = True
    ) -> asyncio.Future[T]:
        """It runs after the jobs before it, even if its caller is cancelled."""
        seconds = ANSWER_SECONDS + size * SECONDS_PER_BYTE

        def guarded() -> T:
            if not self._busy.acquire(timeout=ANSWER_SECONDS / 2):
                raise TimeoutError
            try:
                return job()
            finally:
                self._busy.release()

        async def run(before: asyncio.Task[Any] | None) -> T:
            if before:
                await settled(before, None)
                del before
            try:
                return await self._store.call(guarded, verb, seconds)
            finally:
                if self._last is asyncio.current_task():
                    self._last = None

        self._last = self._tasks.spawn(run(self._last), awaited=awaited)
        return asyncio.shield(self._last) if awaited else self._last

    async def lease(self) -> StoredLease | None:
        """That of the key's session in the store, if it has one."""
        head = await self._queue(lambda: self._storage.head(self._home), "read")
        self._size = sum(head.manifest.blobs.values()) if head and head.manifest else self._size
        return _lease_of(head) if head else None

    async def tombstone(self) -> str | None:
        def job() -> str | None:
            # Format 1 left one beside an earlier state, and so does a deletion that is cut short.
            return None if self._storage.head(self._home) else self._storage.tombstone(self._home)

        return await self._queue(job, "read")

    async def ask(self, question: Callable[[str], T]) -> T:
        """Call it with the key's home, after the writes that are under way."""
        return await self._queue(partial(question, self._home), "read")

    def check(self, lease: str) -> None:
        try:
            if claim := self._claim_of(lease):
                claim.check()
        except OSError as error:
            raise self._store.error("used", error.strerror or "") from None

    def on_lost(self, lease: str, call: Callable[[], object]) -> None:
        if claim := self._claim_of(lease):
            loop = asyncio.get_running_loop()
            claim.lost.add_done_callback(lambda _: loop.call_soon_threadsafe(call))

    def _claim_of(self, lease: str) -> Claim | None:
        return self._claim if self._owner == lease else None

    def _owned(self, lease: str) -> Claim:
        if not (claim := self._claim_of(lease)):
            raise Closed("The session was closed.")
        return claim

    def _readable(self, lease: str) -> Head | None:
        if not self._claim and self._storage.is_claimed(self._home):
            raise self._storage.key_in_use()
        _check_lease(head := self._storage.head(self._home), lease)
        return head

    def _take(self, lease: str) -> Claim:
        """Own the key, unless it has passed to another lease."""
        if not self._claim:
            self._storage.head(self._home)  # which drops an expired state
            claim = self._storage.claim(self._home)
            try:
                _check_lease(claim.head, lease)
            except Closed:
                claim.close()
                raise
            self._claim, self._owner = claim, lease
        if self._owner != lease:
            raise Closed(SUPERSEDED, "superseded")
        return self._claim

    def _release(self, lease: str, status: Status | None = "awake") -> None:
        if claim := self._claim_of(lease):
            self._claim = None
            claim.close(status) if status else claim.give_back()

    async def acquire(self, lease: str, *, leave_files: bool = False) -> Stored:
        def job() -> Stored:
            claim = self._take(lease)
            head, read = claim.head, self._reader(claim.contents)
            leave = (lambda ref: claim.use(ref, read)) if leave_files else None
            try:
                state = head.load(leave=leave) if head else None
                claim.mark("awake")
            except BaseException:
                self._release(lease, None)
                raise
            if not head:
                return Stored(None, "asleep", self._storage.tombstone(self._home))
            return Stored(state, head.status)

        return await self._queue(job, "used", max(self._size, 64 * MIB))

    async def save(self, lease: str, state: SavedState, *, or_clear: bool = False) -> None:
        def job(claim: Claim) -> None:
            try:
                claim.save(self._key, lease, state)
            except OSError:
                if not or_clear:
                    raise
                claim.clear()

        self._size = state.size
        await self._write(lease, job, state.size)
        if or_clear:  # only now: had that missed its deadline, the session would need its blobs
            with contextlib.suppress(StoreError):  # a later save removes them
                await self._queue(lambda: self._owned(lease).remove_unlisted(), "written")

    def _amend(self, lease: str, arguments: LeaseArguments) -> None:
        was_owner, claim = bool(self._claim_of(lease)), self._take(lease)
        try:
            claim.amend(arguments)
        finally:
            if not was_owner:
                self._release(lease, claim.head.status if claim.head else None)

    async def amend(self, lease: str, arguments: LeaseArguments) -> None:
        await self._queue(partial(self._amend, lease, arguments), "written")

    async def copy(self, lease: str) -> Stored | None:
        def job() -> Stored | None:
            _check_lease(head := self._storage.head(self._home), lease)
            if not (head and head.manifest and head.status == "asleep"):
                return None
            try:
                state = head.load()
            except ValueError:  # it woke and was saved again, or waking will name the damage
                return None
            if time.time() - head.saved_at > self._store.renew_seconds:
                with contextlib.suppress(KeyInUse):
                    self._amend(lease, head.manifest.arguments)
            return Stored(state, head.status)

        return await self._queue(job, "read", max(self._size, 64 * MIB))

    def writer(self, lease: str) -> StoreWriter:
        read: Read | None = None

        def job(data: bytes, claim: Claim) -> StoredBlob:
            nonlocal read
            read = read or self._reader(claim.contents)
            return claim.use(claim.put(data), read)

        async def put(data: bytes) -> StoredBlob:
            return await self._write(lease, partial(job, data), len(data))

        async def check_room(size: int) -> None:
            await self._write(lease, lambda _: self._storage.check_room(self._home, size))

        def give_back() -> None:
            if claim := self._claim_of(lease):
                claim.remove_unused()

        return StoreWriter(
            put, check_room, lambda: self._queue(give_back, "written", awaited=False)
        )

    async def _write(self, lease: str, work: Callable[[Claim], T], size: int = 0) -> T:
        def job() -> T:
            claim = self._owned(lease)
            try:
                return work(claim)
            except OSError:
                with contextlib.suppress(OSError):  # the key is still marked as awake
                    claim.mark("unsaved")
                raise

        return await self._queue(job, "written", size)

    async def load_jobs(self, lease: str) -> list[bytes]:
        def job() -> list[bytes]:
            known = self._claim_of(lease) or self._readable(lease)
            return list(known.contents.jobs().values()) if known else []

        return await self._queue(job, "read")

    async def save_job(self, lease: str, id: str, record: bytes | None) -> None:
        size = len(record or b"")
        await self._queue(lambda: self._owned(lease).save_job(id, record), "written", size)

    def release(self, lease: str, status: Status | None) -> None:
        releasing = self._queue(lambda: self._release(lease, status), "written", awaited=False)
        self._store.releases.add(releasing)
        releasing.add_done_callback(self._store.releases.discard)

    def delete(self, lease: str, reason: str | None, *, awaited: bool) -> asyncio.Future[None]:
        def job() -> None:
            was_owner = bool(self._claim_of(lease))
            if was_owner or awaited:
                try:
                    self._take(lease).delete(reason)
                    was_owner = False
                finally:
                    if not (was_owner and awaited):
                        self._release(lease)

        return self._queue(job, "written", awaited=awaited)

    async def browse(self, lease: str) -> StoredSession | None:
        def job() -> StoredSession | None:
            head = self._readable(lease)
            if not (head and head.manifest):
                return None
            reader = self._reader(head.contents)

            async def read(ref: Ref) -> bytes:
                try:
                    return await reader(ref)
                except ValueError:  # it woke and was saved again, or waking will name the damage
                    raise SandboxEnded from None

            state = head.load(whole=False, leave=partial(StoredBlob, read=read))
            return StoredSession(state) if state else None

        return await self._queue(job, "read")

    def _reader(self, contents: Contents) -> Read:
        return keeping_last(lambda ref: self._queue(lambda: read(contents, ref), "read"))


def _lease_of(head: Head) -> StoredLease:
    return StoredLease(head.lease, head.manifest.arguments if head.manifest else LeaseArguments())


def _check_lease(head: Head | None, lease: str) -> None:
    if head and head.lease != lease:
        raise Closed(SUPERSEDED, "superseded")
