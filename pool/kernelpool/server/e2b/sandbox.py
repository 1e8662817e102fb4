"""One of E2B's sandboxes: a keyed session with a time to live, which can be paused and copied."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from typing import Literal

from pydantic import AwareDatetime, BaseModel, Field

from ...arguments import LeaseArguments
from ...errors import KernelPoolError
from ...kernel import Message
from ...pool import LocalPool
from ...session import Checkpoint, LocalSession
from ...session.execution.cell import Cell
from ...tasks import Tasks, within
from ..problems import RETRY_SOON, Problem
from ..tenant import Tenant
from ..tenants import Tenants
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


class Sandbox:
    """Paused, it sleeps in the store. With no store its session ends, and `held` has its state."""

    def __init__(
        self,
        tenants: Tenants,
        session: LocalSession,
        facts: Facts,
        pool: LocalPool,
        check_room: Callable[[Checkpoint], None],
    ) -> None:
        self._tenants = tenants
        self.facts = facts
        self.metadata = {name: text for name, text in session.metadata.items() if name != FACTS}
        self.paused = True
        self.held: Checkpoint | None = None
        self.ends = facts.started
        self.cells: set[Cell] = set()  # running or waiting
        self._pool = pool
        self._check_room = check_room
        self._tasks = Tasks()
        self._changing = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._attach(session)
        self.id = self.tenant.name_of(session)

    @property
    def tenant(self) -> Tenant:
        """It changes if a tenant adopts the plain token that made the sandbox."""
        owner = self._tenants.owner_of(self.session)
        assert owner
        return owner

    def _attach(self, session: LocalSession) -> None:
        self.session = session
        session.on_close.append(self._stop_timer)

    @property
    def has_ended(self) -> bool:
        return bool(self.session.closed and not self.held)

    def run_for(self, seconds: float) -> None:
        self.paused, self.ends = False, now() + timedelta(seconds=seconds)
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
        try:
            if self.facts.on_timeout == "pause" and not self.held:
                await self.pause(variables=self.facts.pause_variables)
            else:
                await self.kill()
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
                    self.run_for(seconds)
                return
            self.run_for(seconds)
            if not variables:
                await self.forget_variables()

    async def checkpoint(self) -> Checkpoint:
        """One that is paused stays so."""
        if not self.paused:
            return await self.session.checkpoint()
        async with self._changing:
            if self.held:
                return self.held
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
