"""A pool in this process: opening and closing it, and the way in to its leases."""

from __future__ import annotations

import asyncio
import os
from collections import Counter
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from ..arguments import CellArguments, LeaseArguments
from ..backends import create_backend
from ..backends.base import Engine
from ..config import Settings, check_options, naming_profile
from ..errors import Closed, check_process, pool_closed
from ..groups import DEFAULT_PROFILE, Group, Groups
from ..limits import parse_size
from ..records import ProfileStats, Stats
from ..relay import OutputSink
from ..result import Result
from ..session import Checkpoint, LocalSession
from ..session.execution.contexts import languages_in
from ..session.host_tools import Toolbox
from ..session.recovery.checkpoint import state_of
from ..spec import Spec
from ..tasks import Tasks, check_loop, settled
from .admission import Admission
from .events import Observers
from .leases import Leases
from .profile_pool import ProfilePool

if TYPE_CHECKING:
    from ..store import Store


class LocalPool:
    """It opens on first use. Keys are the caller's to check, as the service's are longer."""

    _leases: Leases

    def __init__(self, **options: Any) -> None:
        check_options(options)
        self.settings = Settings(**options)
        self.profiles: dict[str, ProfilePool] = {}
        for name, settings in self.settings.by_profile().items():
            with naming_profile(name):
                self.profiles[name] = ProfilePool(name, settings, create_backend(settings.backend))
        self._groups = Groups()
        self._tasks = Tasks()
        self.observers = Observers()
        self.store: Store | None = None
        self._opening: asyncio.Task[None] | None = None
        self._closing: asyncio.Task[None] | None = None
        self._is_open = False
        self._pid = 0

    @property
    def spec(self) -> Spec:
        return self.profiles[DEFAULT_PROFILE].spec

    @property
    def engine(self) -> Engine:
        return self.profiles[DEFAULT_PROFILE].engine

    def set_groups(self, groups: Collection[Group], of_key: Callable[[str], Group | None]) -> None:
        """`of_key` says whose a keyed session is. Call this again when a group's limits change."""
        self._groups.several, self._groups.of_key = len(groups) > 1, of_key
        if self._is_open:
            self._leases.regroup()

    async def lease(
        self,
        key: str | None = None,
        restore: Checkpoint | None = None,
        toolbox: Toolbox | None = None,
        arguments: LeaseArguments | None = None,
        group: Group | None = None,
    ) -> LocalSession:
        state = state_of(restore)
        await self.open()
        group = group or self._groups.owner_of(key)
        session = await self._leases.lease(key, state, arguments or LeaseArguments(), group)
        if toolbox:
            session.slot.tools.toolbox = toolbox
        return session

    async def get(self, key: str) -> LocalSession | None:
        await self.open()
        return await self._leases.get(key)

    def awake(self, key: str) -> LocalSession | None:
        """This asks nothing of the store. Call it only on an open pool."""
        return self._leases.awake(key)

    async def sessions(self, asleep: bool = False) -> list[LocalSession]:
        await self.open()
        sleeping = await self._leases.asleep() if asleep else []
        return [*self._leases.live, *sleeping]

    async def suspend(self, session: LocalSession, *, insist: bool = False) -> None:
        """Put a keyed session to sleep in the store, or raise why it stays awake.

        With `insist` it sleeps with what can be saved, and is told of the rest when it wakes.
        """
        await self._leases.hibernator.suspend_now(session, insist=insist)

    async def why_gone(self, key: str) -> Closed | None:
        return await self._leases.why_gone(key)

    def ending_of(self, lease_id: str) -> Closed | None:
        """How one of the latest leases ended."""
        return self._leases.endings.get(lease_id)

    async def run(self, cell: CellArguments, sink: OutputSink | None) -> Result:
        session = await self.lease_for_one()
        try:
            return await session.start(cell, sink).result()
        finally:
            session.end()

    async def lease_for_one(self, group: Group | None = None) -> LocalSession:
        session = await self.lease(group=group)
        session.slot.recovers = False
        return session

    async def wait(self) -> None:
        await self.open()
        for profile in self.profiles.values():
            await profile.warm.wait_for(profile.warm.size)

    def check_ready(self) -> bool:
        """Whether sandboxes of the default profile can be had. Call it only on an open pool."""
        return self.profiles[DEFAULT_PROFILE].warm.check_ready()

    def stop_refilling(self) -> None:
        """The warm sandboxes are still handed out, but others start only when they are needed."""
        for profile in self.profiles.values():
            profile.warm.size = 0

    async def describe(self, profile: str | None = None, group: Group | None = None) -> str:
        name, group = LeaseArguments(profile).profile, group or self._groups.default
        await self.open()
        found = self._leases.profile(name, group)
        return await found.describe(self._leases.source(found, group).take, group)

    async def languages(self, profile: str | None = None, group: Group | None = None) -> list[str]:
        """Those that a profile's image has a kernel for."""
        name, group = LeaseArguments(profile).profile, group or self._groups.default
        await self.open()
        found = self._leases.profile(name, group)
        return languages_in(await found.inventory(self._leases.source(found, group).take))

    async def stats(self) -> Stats:
        if not (self._is_open and self._closing):
            await self.open()
        return self.stats_now()

    def stats_now(self, group: Group | None = None) -> Stats:
        """With a group: its leases and waiters, its quota, and the profiles that it may use."""
        leases, slots = self._leases, self._leases.admission.slots
        leased = Counter(s.profile for s in leases.live.values() if group in (None, s.group))
        waiting = leases.waiting(group)
        shown = [each for each in self.profiles.values() if not group or group.allows(each.name)]
        pools = [profile.warm for profile in shown]
        ends = sum((warm.ends for warm in pools), Counter[str]())
        return Stats(
            backend=self.engine.name,
            warm=sum(len(warm.ready) for warm in pools),
            starting=sum(len(warm.starting) for warm in pools),
            leased=leased.total(),
            waiting=waiting.total(),
            max_sessions=min(slots, (group and group.max_sessions) or slots),
            leases=leases.total,
            cells=leases.cells,
            started=sum(warm.started for warm in pools),
            destroyed=ends.total(),
            ends=dict(ends),
            start_failures=sum(warm.failures for warm in pools),
            last_failure=next((str(w.last_failure) for w in pools if w.last_failure), None),
            snapshot=self.profiles[DEFAULT_PROFILE].starter.status,
            max_memory=leases.admission.max_memory,
            profiles={
                profile.name: ProfileStats(
                    warm=len(profile.warm.ready),
                    starting=len(profile.warm.starting),
                    leased=leased[profile.name],
                    waiting=waiting[profile.name],
                    memory_limit=profile.settings.limits.memory,
                    snapshot=profile.starter.status,
                )
                for profile in shown
            },
        )

    async def close(self) -> None:
        if self._pid not in (0, os.getpid()):
            return
        if not self._closing:
            if self._is_open and self._opening:
                check_loop(self._opening.get_loop())
            self._closing = asyncio.get_running_loop().create_task(self._close())
        if not self._closing.done():
            await asyncio.shield(self._closing)

    async def open(self) -> None:
        check_process(self._pid or os.getpid())
        if not self._is_open and not self._closing:
            # An opening that failed has left nothing, so the next call may try again.
            if not self._opening or self._opening.done():
                self._pid = os.getpid()
                self._opening = asyncio.get_running_loop().create_task(self._start())
                # Whoever wanted its error may have been cancelled by then.
                self._opening.add_done_callback(lambda t: t.cancelled() or t.exception())
            opening = self._opening
            await settled(opening, None)
            if not opening.cancelled():
                opening.result()
        if self._closing:
            raise pool_closed()
        if self._opening:
            check_loop(self._opening.get_loop())

    async def _start(self) -> None:
        settings, profiles, store = self.settings, self.profiles, None
        if settings.store:
            from ..store import Store  # it needs POSIX, and the HTTP client does not

            self.store = store = Store(settings, self._tasks)
        try:
            if store:
                await store.open()
            for name, profile in profiles.items():
                with naming_profile(name):
                    await profile.open(self._groups, self._tasks, self.observers)
        except BaseException:
            if store:
                store.close()
            await self._close_profiles()
            for profile in profiles.values():
                profile.backend = create_backend(settings.backend)
            raise
        self._leases = Leases(
            settings, self._admission(), profiles, self._groups, store, self._tasks, self.observers
        )
        self._is_open = True

    def _admission(self) -> Admission:
        settings = self.settings
        sizes = [profile.settings.limits.memory for profile in self.profiles.values()]
        if settings.max_memory is not None:
            memory = parse_size("max_memory", settings.max_memory)
        else:  # few sessions come near their limit, so the machine's memory is given out twice
            asked_for = (settings.max_sessions or 0) * settings.limits.memory
            memory = max(2 * self.engine.memory, asked_for, *sizes)
        slots = settings.max_sessions or memory // min(sizes)
        return Admission(slots, memory, settings.max_waiting)

    async def _close(self) -> None:
        if self._opening and not self._opening.done():
            self._opening.cancel()
            await asyncio.wait([self._opening])
        if self._is_open:
            await self._leases.close()
        await self._close_profiles()

    async def _close_profiles(self) -> None:
        for profile in self.profiles.values():
            profile.stop()
        await self._tasks.wait()
        if self.store:
            await self.store.leave()
        await asyncio.gather(*(profile.backend.close() for profile in self.profiles.values()))
