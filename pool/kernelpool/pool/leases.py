"""Who holds a session: the keys, the queue for a slot, and the end of each lease."""

from __future__ import annotations

import asyncio
import contextlib
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, TypeVar

from .. import tracing
from ..arguments import LeaseArguments
from ..config import Settings
from ..errors import BusyLimit, Closed, PoolBusy, pool_closed
from ..groups import DEFAULT_PROFILE, Group, Groups
from ..result import Result
from ..session import LocalSession, notices
from ..session.lifecycle import State
from ..session.recovery.checkpoint import SavedState
from ..session.recovery.record import StoredLease
from ..tasks import Tasks, settled
from .admission import Admission, NoSlot, Slot
from .events import Event, Observers
from .hibernator import Hibernator
from .profile_pool import ProfilePool
from .refusals import refusal
from .source import LeaseSource

if TYPE_CHECKING:
    from ..store import Store

T = TypeVar("T")

ROOM_CHECK_SECONDS = 0.05


class Latest(OrderedDict[str, T]):
    """A mapping that forgets its oldest entries."""

    def __init__(self, most: int = 10_000) -> None:
        super().__init__()
        self._most = most

    def put(self, key: str, value: T) -> None:
        self[key] = value
        if len(self) > self._most:
            self.popitem(last=False)


class Leases:
    def __init__(
        self,
        settings: Settings,
        admission: Admission,
        profiles: Mapping[str, ProfilePool],
        groups: Groups,
        store: Store | None,
        tasks: Tasks,
        observers: Observers,
    ) -> None:
        self.admission = admission
        self.live: dict[LocalSession, Slot] = {}
        self.endings: Latest[Closed] = Latest(1000)  # by lease id
        self.total = 0
        self.cells = 0
        # A session that sleeps is here for as long as someone holds it.
        self._by_key: weakref.WeakValueDictionary[str, LocalSession] = weakref.WeakValueDictionary()
        self._asleep_with_tools: Latest[LocalSession] = Latest()  # no store can hold those
        self._expired: Latest[str] = Latest()  # the reason, by key
        self._settings = settings
        self._profiles = profiles
        self._groups = groups
        self._store = store
        self._tasks = tasks
        self._observers = observers
        self.hibernator = Hibernator(tasks)
        self._loop = asyncio.get_running_loop()
        self._room_check: asyncio.Handle | None = None
        self._opening: dict[str, asyncio.Future[None]] = {}
        self._beginning: set[str | None] = set()
        self._closed = False

    @contextlib.asynccontextmanager
    async def _key_lock(self, key: str) -> AsyncIterator[None]:
        """Callers that race for one key go one at a time. If the first fails, the next tries."""
        while earlier := self._opening.get(key):
            await settled(earlier, None)
        self._opening[key] = self._loop.create_future()
        try:
            yield
        finally:
            self._opening.pop(key).set_result(None)

    def awake(self, key: str) -> LocalSession | None:
        known = self._by_key.get(key)
        return known if known and known.lifecycle.state is not State.SUSPENDED else None

    async def get(self, key: str) -> LocalSession | None:
        """The key's session, awake or asleep."""
        if not self._store or self.awake(key):
            return self._by_key.get(key)
        stored = await self._store.record(key).lease()
        # A session that is beginning has its key in the store already.
        if stored and key not in self._beginning and not self._closed:
            return self._sleeping(key, stored)
        known = self._by_key.get(key)
        if self._store.tag and known and known.lifecycle.state is State.SUSPENDED and not stored:
            known.end("moved")  # another replica has closed it
        return self._by_key.get(key)

    def _sleeping(self, key: str, stored: StoredLease) -> LocalSession:
        """The handle on what the store holds under this key."""
        known = self._by_key.get(key)
        if known and known.lifecycle.state is not State.SUSPENDED:
            return known
        if known and known.id == stored.id:
            if stored.arguments.metadata:  # which another pool may have changed
                known.arguments = stored.arguments
            return known
        if known:  # another pool closed it, and used its key again
            known.end("superseded")
        self._expired.pop(key, None)
        # If its profile has been removed, it can still be listed, read and closed.
        name = stored.arguments.profile or DEFAULT_PROFILE
        profile = self._profiles.get(name) or self._profiles[DEFAULT_PROFILE]
        source = self.source(profile, self._groups.owner_of(key), stored.arguments.env)
        self._by_key[key] = session = self._new(key, stored.arguments, source, stored.id)
        return session

    async def asleep(self) -> list[LocalSession]:
        found = await self._store.sleeping() if self._store else {}
        self._check_open()
        sessions = (self._sleeping(k, v) for k, v in found.items() if k not in self._beginning)
        return [session for session in sessions if session.lifecycle.asleep]

    async def why_gone(self, key: str) -> Closed | None:
        """How the key's last session ended, if nobody closed it."""
        reason = self._expired.get(key)
        if self._store and not reason:
            reason = await self._store.record(key).tombstone()
        if not reason:
            return None
        known_to_callers = reason if reason in ("idle", "lifetime") else "expired"
        return Closed(notices.ending(reason, self._settings), known_to_callers)

    async def lease(
        self,
        key: str | None,
        restore: SavedState | None,
        arguments: LeaseArguments,
        group: Group,
    ) -> LocalSession:
        with tracing.span("lease", tenant=group.name or None) as set_attributes:
            session = await self._lease(key, restore, arguments, group)
            set_attributes(lease=session.id, profile=session.profile)
        return session

    async def _lease(
        self,
        key: str | None,
        restore: SavedState | None,
        arguments: LeaseArguments,
        group: Group,
    ) -> LocalSession:
        deadline = time.monotonic() + self._settings.lease_timeout
        if key is None:
            return await self._open(None, restore, arguments, group, deadline)
        async with self._key_lock(key):
            if not (session := await self.get(key)):
                try:
                    return await self._open(key, restore, arguments, group, deadline)
                except Closed as closed:  # another pool may have stored one while we waited
                    if closed.reason != "superseded" or not (session := await self.get(key)):
                        raise
        if restore:
            raise ValueError(
                "This key has a session already, which a restore would overwrite. "
                "Close it first, or use another key."
            )
        arguments.check_agrees(session.arguments)
        with session.in_use():
            if session.lifecycle.asleep:
                await session.kernel()
        return session

    def profile(self, name: str | None, group: Group) -> ProfilePool:
        name = name or DEFAULT_PROFILE
        group.check_allows(name)  # first, so that a tenant cannot learn the others' names
        if name not in self._profiles:
            known = ", ".join(filter(group.allows, self._profiles))
            raise ValueError(f"There is no profile {name!r}. The profiles are: {known}.")
        return self._profiles[name]

    def source(
        self, profile: ProfilePool, group: Group, env: Mapping[str, str] | None = None
    ) -> LeaseSource:
        return LeaseSource(profile, group, env, lambda slot: self._busy("start", slot))

    def _new(
        self,
        key: str | None,
        arguments: LeaseArguments,
        source: LeaseSource,
        stored_id: str | None = None,
    ) -> LocalSession:
        record = self._store.record(key) if self._store and key else None
        tag = self._store.tag if self._store and not key else ""
        return LocalSession(key, arguments, source, self._tasks, self, record, stored_id, tag)

    async def _open(
        self,
        key: str | None,
        restore: SavedState | None,
        arguments: LeaseArguments,
        group: Group,
        deadline: float,
    ) -> LocalSession:
        started = time.monotonic()
        source = self.source(self.profile(arguments.profile, group), group, arguments.env)
        await self._admit(slot := source.new_slot(), deadline - started)
        session = self._new(key, arguments, source)
        self._beginning.add(key)
        try:
            await session.begin(restore, self._expired.get(key or ""))
            self._check_open()
        except BaseException:
            session.end()
            self.admission.leave(slot)
            raise
        finally:
            self._beginning.discard(key)
        self._expired.pop(key or "", None)
        self.total += 1
        self._register(session, slot, started)
        session.expiry.start()
        return session

    def waiting(self, group: Group | None = None) -> Counter[str]:
        """By profile: those who wait for a slot, or with one for a sandbox."""
        counts = Counter(slot.profile for slot in self.admission.wanted(group))
        counts.update({name: each.warm.waiting(group) for name, each in self._profiles.items()})
        return counts

    def _check_open(self) -> None:
        if self._closed:
            raise pool_closed()

    async def _admit(self, slot: Slot, seconds: float) -> None:
        self._check_open()
        if self._store and not self._room_check:
            self._room_check = self._loop.call_soon(self._make_room)
        try:
            await self.admission.enter(slot, seconds)
        except NoSlot as why:
            raise self._busy(why.limit, slot, why.waited) from None
        if self._closed:
            self.admission.leave(slot)
            raise pool_closed()

    def _make_room(self) -> None:
        self._room_check = None
        if self.admission.waiting:
            self.hibernator.make_room(self.live, self.admission)
            self._room_check = self._loop.call_later(ROOM_CHECK_SECONDS, self._make_room)

    def _busy(self, limit: BusyLimit, slot: Slot, waited: bool = True) -> PoolBusy:
        return refusal(
            limit,
            slot,
            self._settings,
            self.admission,
            waited=waited,
            waiting=self.waiting().total(),
            shared=self._groups.several,
            failure=self._profiles[slot.profile].warm.last_failure,
        )

    def _register(self, session: LocalSession, slot: Slot, asked_at: float) -> None:
        self.live[session] = slot
        if session.key is not None:
            self._by_key[session.key] = session
            self._asleep_with_tools.pop(session.key, None)
            if self._move_to_owner(session):  # its key changed hands while it waited
                self.admission.serve()
        self._observers.emit(Event("lease", session, seconds=time.monotonic() - asked_at))

    def regroup(self) -> None:
        """After a change to the groups' limits, or to whose the keys are."""
        for session in list(self._by_key.values()):
            self._move_to_owner(session)
        self.admission.serve()

    def _move_to_owner(self, session: LocalSession) -> bool:
        """Whether its slot was another group's."""
        session.source.group = group = self._groups.of_key(session.key or "") or session.group
        if (slot := self.live.get(session)) and slot.group is not group:
            self.live[session] = self.admission.move(slot, group)
            return True
        return False

    async def acquire_slot(self, session: LocalSession) -> None:
        asked_at = time.monotonic()
        if session.profile not in self._profiles:
            raise ValueError(
                f"This session has the profile {session.profile!r}, which the pool no longer has. "
                "Its state is kept, and its files can be read. To go on, add the profile again, "
                "or close the session and lease a new one."
            )
        session.group.check_allows(session.profile)  # which may have changed while it slept
        slot = Slot(session.group, session.profile, session.settings.limits.memory)
        await self._admit(slot, self._settings.lease_timeout)
        self._register(session, slot, asked_at)

    def release_slot(self, session: LocalSession, reason: str) -> None:
        slot = self.live.pop(session)
        if reason == "asleep" and session.key and session.slot.tools.toolbox.specs:
            self._asleep_with_tools.put(session.key, session)
        self.admission.leave(slot)
        self._observers.emit(Event("lease_end", session, reason))

    def cell_ended(self, session: LocalSession, result: Result) -> None:
        self.cells += 1
        self._observers.emit(Event("cell", session, result.status, result.seconds, result.usage))

    def session_idle(self, session: LocalSession) -> None:
        if self._store and session.sleeps:
            session.expiry.start()  # in case it stays awake
            self.hibernator.suspend(session, insist=True)
        else:
            session.end("idle")

    def session_closed(self, session: LocalSession, closed: Closed) -> None:
        if closed.reason != "moved":  # its lease goes on, and may come back to this pool
            self.endings.put(session.id, closed)
        if session in self.live:
            self.release_slot(session, closed.reason)
        if session.key is not None and self._by_key.get(session.key) is session:
            del self._by_key[session.key]
            self._asleep_with_tools.pop(session.key, None)
            if closed.reason in ("idle", "lifetime"):
                self._expired.put(session.key, closed.reason)

    async def close(self) -> None:
        self._closed = True
        for profile in self._profiles.values():
            profile.warm.size = 0
        self.admission.dismiss()
        if self._store:
            self._store.close()
        for session in list(self.live):
            if session.key is None or not self._store:
                session.end("pool_closed")
        await self.hibernator.close(self.live)
        for session in list(self._by_key.values()):
            session.end("pool_closed")
