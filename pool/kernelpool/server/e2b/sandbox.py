"""One of E2B's sandboxes: a keyed session with a time to live, which can be paused and copied."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta, timezone
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from ...arguments import LeaseArguments
from ...errors import KernelPoolError, KeyInUse
from ...kernel import Message
from ...session import Checkpoint, LocalSession
from ...session.execution.cell import Cell
from ...tasks import Tasks, settled, within
from ..problems import RETRY_SOON, Problem
from ..service import Service
from ..tenant import Tenant
from .network import Network

log = logging.getLogger("kernelpool.server")

FACTS = "kernelpool.e2b"  # the entry of a session's metadata that makes it a sandbox
FOREVER = 2.0**31  # seconds
PAUSE_SECONDS = 30  # for the calls in progress to end


def now() -> datetime:
    return datetime.now(timezone.utc)


class Facts(BaseModel):
    """What was asked for as it was made. The store keeps this with the session."""

    template: str
    started: AwareDatetime = Field(default_factory=now)
    timeout: int
    on_timeout: Literal["kill", "pause"] = "kill"
    pause_variables: bool = True
    auto_resume: bool = False
    network: Network = Network()
    idempotency_key: str | None = None
    # A snapshot is a copy of a sandbox that stays paused.
    snapshot_of: str | None = None
    snapshot_name: str | None = None
    # While it runs, when its time is up. Only replicas keep it: a lone service's restart pauses it.
    ends: AwareDatetime | None = None

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> Facts | None:
        """None for a session of another frontend."""
        try:
            return cls.model_validate_json(metadata[FACTS])
        except (KeyError, ValidationError):
            return None

    def as_metadata(self) -> dict[str, str]:
        return {FACTS: self.model_dump_json(exclude_defaults=True)}


class Sandbox:
    """Paused, it sleeps in the store. With no store its session ends, and `held` has its state."""

    def __init__(
        self,
        service: Service,
        session: LocalSession,
        facts: Facts,
        check_room: Callable[[Checkpoint], None],
    ) -> None:
        self._service = service
        self.facts = facts
        self.metadata = {name: text for name, text in session.metadata.items() if name != FACTS}
        self.paused = True
        self.held: Checkpoint | None = None
        self.ends = facts.started
        self.cells: set[Cell] = set()  # running or waiting
        self._pool = service.pool
        self._check_room = check_room
        self._tasks = Tasks()
        self._changing = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._followed: str | None = None  # the facts in the session's metadata, as last seen
        self._overdue: asyncio.Task[None] | None = None
        self._attach(session)
        self.id = self.tenant.name_of(session)

    @property
    def tenant(self) -> Tenant:
        """It changes if a tenant adopts the plain token that made the sandbox."""
        owner = self._service.tenants.owner_of(self.session)
        assert owner
        return owner

    def _attach(self, session: LocalSession) -> None:
        self.session = session
        session.on_close.append(self._stop_timer)

    @property
    def has_ended(self) -> bool:
        return bool(self.session.closed and not self.held)

    def follow(self) -> None:
        """Take over what the store says, which another replica may have changed."""
        text = self.session.metadata.get(FACTS)
        if text == self._followed or self._changing.locked():
            return
        self._followed, self.facts = text, Facts.of(self.session.metadata) or self.facts
        self._stop_timer()
        self.paused, self.ends = not self.facts.ends, self.facts.ends or self.ends
        if self.facts.ends and self.ends <= now():
            self._overdue = self._tasks.spawn(self._time_out())
        elif self.facts.ends:
            self._expire_in((self.ends - now()).total_seconds())

    async def settle(self) -> None:
        """If its time ran out while no replica had it, wait until it has ended or paused."""
        if self._overdue:
            await settled(self._overdue, None)

    async def _record(self, **changes: object) -> None:
        """The caller has the lock."""
        facts = self.facts.model_copy(update=changes)
        if facts != self.facts and not self.held:
            await self.session.set_metadata({**self.metadata, **facts.as_metadata()})
        self.facts, self._followed = facts, self.session.metadata.get(FACTS)

    async def set_network(self, network: Network) -> None:
        async with self._changing:
            await self._record(network=network)

    async def start(self) -> None:
        async with self._changing:
            await self._run_for(self.facts.timeout)

    async def set_timeout(self, seconds: float) -> bool:
        """False if it is paused."""
        async with self._changing:
            if not self.paused:
                await self._run_for(seconds)
            return not self.paused

    async def _run_for(self, seconds: float) -> None:
        ends = now() + timedelta(seconds=seconds)
        await self._record(ends=ends if self._service.replicas else None)
        self.paused, self.ends = False, ends
        self.session.expiry.touch()
        self._expire_in(seconds)

    def _expire_in(self, seconds: float) -> None:
        self._stop_timer()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(seconds, lambda: self._tasks.spawn(self._expire()))

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    async def _expire(self) -> None:
        if not (self.facts.ends and self.session.key and self.session.lifecycle.asleep):
            await self._time_out()
            return
        self._followed = None  # another replica may have given it more time
        with contextlib.suppress(KernelPoolError):  # then the next call for it decides
            if await self._pool.get(self.session.key) is self.session:
                self.follow()

    async def _time_out(self) -> None:
        try:
            if self.facts.on_timeout == "pause" and not self.held:
                await self.pause(variables=self.facts.pause_variables)
            else:
                await self.kill()
        except KeyInUse:  # by a replica that has a timer of its own
            self._followed = None
        except (KernelPoolError, OSError, Problem) as error:
            if not self.has_ended:
                log.warning("an E2B sandbox runs on past its timeout: %s", error)

    async def kill(self) -> None:
        async with self._changing:
            await self.session.close()
            self.held = None
            self._stop_timer()

    async def pause(self, *, variables: bool = True) -> bool:
        """False if it was paused already. If its state cannot be saved this raises, and it runs."""
        async with self._changing:
            if self.paused:
                return False
            self.paused = True  # so no call begins
            try:
                await self._stop_work()
                if not variables:
                    await self.forget_variables()
                await self._save()
            except BaseException:
                self.paused = False
                raise
            self.ends = now()
            return True

    async def _stop_work(self) -> None:
        session = self.session
        for cell in self.cells:
            cell.halt()
        await asyncio.gather(*(each.kill() for each in session.processes.list() if each.running))
        try:
            await within(session.expiry.until_unused(), PAUSE_SECONDS)
        except asyncio.TimeoutError:
            message = (
                f"The sandbox was not paused: a call was still using it after {PAUSE_SECONDS} s."
            )
            raise Problem(503, message, headers=RETRY_SOON) from None

    async def _save(self) -> None:
        if self._pool.settings.store:
            await self._pool.suspend(self.session)
            await self._record(ends=None)
            self._stop_timer()
        else:
            self._check_room(state := await self.session.checkpoint())
            self.held = state
            self.session.end()
            self._expire_in(self._pool.settings.store_expiry or FOREVER)

    async def resume(self, seconds: float, *, variables: bool = True) -> None:
        """Have it run for at least this long."""
        async with self._changing:
            session = self.session
            if self.held:
                arguments = LeaseArguments(session.profile, session.env, session.metadata)
                self._attach(await self.tenant.lease(self.id, self.held, arguments=arguments))
                self.held = None
            elif self.paused:
                with session.in_use():
                    await session.kernel()
            else:
                session.expiry.touch()
                if seconds > (self.ends - now()).total_seconds():
                    await self._run_for(seconds)
                return
            await self._run_for(seconds)
            if not variables:
                await self.forget_variables()

    async def checkpoint(self) -> Checkpoint:
        """One that is paused stays so."""
        if not self.paused:
            return await self.session.checkpoint()
        async with self._changing:
            if state := self.held or await self.session.stored_checkpoint():
                return state
            try:
                return await self.session.checkpoint()
            finally:
                if self.paused and not self.session.closed:
                    await self._pool.suspend(self.session)

    async def forget_variables(self) -> None:
        """The main kernel cannot restart without its sandbox, and so without the other kernels."""
        request = Message.execute("__import__('IPython').get_ipython().reset()", silent=True)
        result = await self.session.request(Cell(request, self.session.settings.control_timeout))
        if not result.ok:
            raise Problem(503, f"The variables could not be cleared. {result.to_text(500)}")
