"""Any sequence of calls and faults keeps the pool's books straight, on a fake backend."""

import asyncio
import contextlib
from unittest import mock

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kernelpool import AsyncPool, BackendError, Closed, PoolBusy
from support.fake_backend import FakeBackend, VirtualLoop

SLOTS, QUEUE = 3, 2
ANY = st.integers(0, 50)
VERDICTS = {
    "ok": {"ok", "crashed", "interrupted"},
    "hang": {"timeout", "crashed", "interrupted"},
    "stubborn": {"timeout", "crashed", "interrupted"},
    "crash": {"crashed", "interrupted"},
}


def pick(items, n):
    return items[n % len(items)]


class PoolMachine(RuleBasedStateMachine):
    """Rules only start calls; time moves in rules of its own, so calls overlap in every way."""

    def __init__(self):
        super().__init__()
        self.loop, self.backend = VirtualLoop(), FakeBackend()
        self.pool, self.calls, self.sessions, self.tenants = None, [], [], {}

    @initialize(warm=st.integers(0, 2), on_timeout=st.sampled_from(["replace", "interrupt"]))
    def open(self, warm, on_timeout):
        with mock.patch("kernelpool.pool.pool.create_backend", lambda _: self.backend):
            bounds = {"max_sessions": SLOTS, "max_waiting": QUEUE, "idle_timeout": 50}
            self.pool = AsyncPool(warm=warm, on_timeout=on_timeout, timeout=3, **bounds)
        self.warm = warm
        self.loop.run_until_complete(self.pool.wait())

    def start(self, work):
        async def call():
            with contextlib.suppress(Closed, PoolBusy, BackendError, ConnectionResetError):
                await work()

        self.calls.append(self.loop.create_task(call()))

    @rule(key=st.sampled_from([None, None, "a", "b"]), seconds=st.sampled_from([0, 2]))
    def lease(self, key, seconds):
        async def work():
            self.sessions.append(await self.pool.lease(key))
            assert self.sessions[-1].key == key

        self.start(work)
        self.wait(seconds)

    @precondition(lambda self: self.sessions)
    @rule(n=ANY, code=st.sampled_from(list(VERDICTS)))
    def run(self, n, code):
        async def work():
            result = await pick(self.sessions, n).run(code)
            assert result.status in VERDICTS[code]
            assert result.notice or (result.ok and result.state == "kept")

        self.start(work)

    @precondition(lambda self: self.sessions)
    @rule(n=ANY, name=st.sampled_from(["close", "reset", "interrupt", "variables", "list"]))
    def call(self, n, name):
        session = pick(self.sessions, n)
        self.start(session.files.list if name == "list" else getattr(session, name))

    @precondition(lambda self: self.calls)
    @rule(n=ANY)
    def cancel(self, n):
        pick(self.calls, n).cancel()

    @precondition(lambda self: self.backend.live)
    @rule(n=ANY)
    def remove_a_sandbox(self, n):
        pick(self.backend.live, n).vanish()

    @rule(broken=st.sampled_from([False, False, True]))
    def engine(self, broken):
        self.backend.broken = broken

    @rule(seconds=st.sampled_from([0, 0, 0.1, 1, 5, 60]))
    def wait(self, seconds):
        self.loop.run_until_complete(asyncio.sleep(seconds))

    @invariant()
    def books_are_straight(self):
        stats = self.pool._core.stats_now()
        assert stats.leased <= SLOTS
        assert (queued := self.pool._core._leases.admission.waiting) <= QUEUE
        assert queued <= stats.waiting <= queued + SLOTS
        assert stats.warm <= self.warm
        for session in self.sessions:
            if session.sandbox_id:
                assert self.tenants.setdefault(session.sandbox_id, session) is session
        keys = [session.key for session in set(self.sessions) if session.key and session.sandbox_id]
        assert len(keys) == len(set(keys))
        for call in [call for call in self.calls if call.done()]:
            self.calls.remove(call)
            assert call.cancelled() or call.result() is None
        assert self.loop.errors == []

    async def wind_down(self):
        """Left alone, every call ends, every lease expires, and every slot can be had again."""
        self.backend.broken = False
        await asyncio.sleep(1000)
        self.books_are_straight()
        assert (self.calls, await self.pool.sessions()) == ([], [])
        assert len(self.backend.live) == self.warm
        for _ in range(SLOTS):
            session = await self.pool.lease()
            assert self.backend.sandboxes[session.sandbox_id].cells == []
        await self.pool.close()
        assert self.backend.live == []
        assert asyncio.all_tasks() == {asyncio.current_task()}

    def teardown(self):
        with contextlib.closing(self.loop):
            if self.pool:
                self.loop.run_until_complete(self.wind_down())


TestPoolMachine = PoolMachine.TestCase
TestPoolMachine.settings = settings(
    max_examples=60,
    stateful_step_count=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
