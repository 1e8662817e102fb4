"""Any sequence of calls and faults keeps the pool's books straight, on a fake backend."""

import asyncio
import contextlib
from unittest import mock

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kernelpool import AsyncPool, BackendError, Closed, Limits, PoolBusy, Profile
from kernelpool.arguments import LeaseArguments
from kernelpool.pool import Group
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
            bounds |= {"max_memory": "4g", "profiles": {"b": Profile(limits=Limits("3g"), warm=0)}}
            self.pool = AsyncPool(warm=warm, on_timeout=on_timeout, timeout=3, **bounds)
        self.warm, self.groups = warm, [Group("capped", max_sessions=2), Group("free")]
        self.pool._core.set_groups(self.groups, lambda key: None)
        self.loop.run_until_complete(self.pool.wait())

    def start(self, work):
        async def call():
            with contextlib.suppress(Closed, PoolBusy, BackendError, ConnectionResetError):
                await work()

        self.calls.append(self.loop.create_task(call()))

    @rule(key=st.sampled_from([None, None, "a", "b"]), seconds=st.sampled_from([0, 2]), n=ANY)
    def lease(self, key, seconds, n):
        async def work():
            is_large = key == "b" or (key is None and n % 5 == 0)
            arguments = LeaseArguments("b", {"A": "1"}) if is_large else None
            core = await self.pool._core.lease(key, None, None, arguments, pick(self.groups, n))
            self.sessions.append(self.pool._wrap(core))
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
        assert sum(p.leased * p.memory_limit for p in stats.profiles.values()) <= stats.max_memory
        assert self.pool._core.stats_now(self.groups[0]).leased <= 2
        assert sum(group.waiting for group in self.groups) == stats.waiting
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
        assert {(group.leased, group.memory, group.waiting) for group in self.groups} == {(0, 0, 0)}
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
