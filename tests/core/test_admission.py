"""Memory and fairness in the queues, on a fake backend in virtual time."""

import asyncio
import contextlib

import pytest

from kernelpool import Limits, PoolBusy, Profile
from kernelpool.arguments import LeaseArguments
from kernelpool.errors import ProfileNotAllowed
from kernelpool.pool import Group
from kernelpool.pool.admission import Admission, Slot
from support.fake_backend import START_SECONDS
from support.simulation import now, queued, simulated

LARGE = {"large": Profile(limits=Limits(memory="4g"))}


def shared(pool, *groups):
    pool._core.set_groups(groups, lambda key: None)
    return pool._core


@contextlib.asynccontextmanager
async def flood(pool, group=None, callers=30, profile=None):
    """Each caller holds a lease for a moment, again and again."""

    async def caller(seconds):
        while True:
            try:
                session = await pool.lease(arguments=LeaseArguments(profile), group=group)
            except PoolBusy:
                await asyncio.sleep(0.2)
                continue
            try:
                await asyncio.sleep(seconds)
            finally:
                session.end()

    tasks = [asyncio.create_task(caller(1 + n / callers)) for n in range(callers)]
    await asyncio.sleep(10)
    yield
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def seconds_to_lease(pool, group, profile=None):
    start = now()
    (await pool.lease(arguments=LeaseArguments(profile), group=group)).end()
    return now() - start


@simulated
async def test_memory_limits_add_up_to_no_more_than_max_memory(make, backend):
    pool = make(profiles=LARGE, max_memory="6g", max_sessions=10)
    large, _ = await pool.lease(profile="large"), await pool.lease()
    with pytest.raises(PoolBusy, match=r"5 GiB of 6 GiB.*needs 4 GiB.*max_memory") as caught:
        await pool.lease(profile="large")
    assert caught.value.limit == "memory"
    await pool.lease()
    waiter = await queued(pool.lease(profile="large"))
    profiles = (await pool.stats()).profiles
    assert [(p.leased, p.waiting, p.warm) for p in profiles.values()][1] == (1, 1, 2)
    assert profiles["default"].leased == 2
    await large.close()
    assert (await waiter).profile == "large"


@simulated
async def test_by_default_memory_is_twice_the_machines_and_holds_any_one_profile(make, backend):
    stats = await make(profiles=LARGE).stats()
    assert (stats.max_memory, stats.max_sessions) == (16 * 2**30, 16)
    assert (await make(max_sessions=40).stats()).max_memory == 40 * 2**30
    huge = make(profiles={"huge": Profile(limits=Limits(memory="64g"))})
    assert (await huge.lease(profile="huge")).profile == "huge"


@simulated
async def test_large_request_is_not_starved_by_small_ones(make, backend):
    pool = make(profiles=LARGE, max_memory="4g")._core
    async with flood(pool, callers=8):
        assert await seconds_to_lease(pool, None, "large") < 10


@simulated
async def test_large_request_is_not_starved_by_many_tenants_that_hold_less(make, backend):
    mine, *others = groups = [Group(str(n)) for n in range(9)]
    pool = shared(make(profiles=LARGE, max_memory="5g"), *groups)
    await pool.lease(group=mine)
    async with contextlib.AsyncExitStack() as stack:
        for group in others:
            await stack.enter_async_context(flood(pool, group, callers=2))
        assert await seconds_to_lease(pool, mine, "large") < 15


@simulated
async def test_small_request_goes_on_once_the_large_one_before_it_gives_up(make, backend):
    pool = make(profiles=LARGE, max_memory="4g")
    await pool.lease()
    large, small = await queued(pool.lease(profile="large")), await queued(pool.lease())
    await asyncio.sleep(5)
    assert not small.done()
    large.cancel()
    await asyncio.sleep(0.1)
    assert small.done()


@simulated
async def test_flood_of_large_requests_that_cannot_fit_blocks_no_other_tenant(make, backend):
    loud, quiet = Group("loud"), Group("quiet")
    pool = shared(make(profiles=LARGE, max_memory="6g"), loud, quiet)
    for _ in range(3):
        await pool.lease(group=Group("for good"))
    async with flood(pool, loud, profile="large"):
        for _ in range(20):
            assert await seconds_to_lease(pool, quiet) < 0.1
            await asyncio.sleep(2)


@simulated
async def test_flood_within_its_quota_leaves_another_tenant_a_warm_sandbox(make, backend):
    loud, quiet = Group("loud", max_sessions=12), Group("quiet")
    pool = shared(make(), loud, quiet)
    async with flood(pool, loud):
        for _ in range(10):
            assert await seconds_to_lease(pool, quiet) == 0
            await asyncio.sleep(3.37)  # out of step with the starts
    assert (await pool.stats()).leases > 60  # the flood was served too


@simulated
async def test_flood_that_holds_every_slot_and_fills_the_queue_costs_another_one_turn(
    make, backend
):
    loud, quiet = Group("loud"), Group("quiet")
    pool = shared(make(warm=0, max_sessions=8, max_waiting=20), loud, quiet)
    alone = await seconds_to_lease(pool, quiet) - START_SECONDS  # opening starts one too
    async with flood(pool, loud, callers=60):
        for _ in range(10):
            assert pool.stats_now(loud).waiting >= 15
            assert await seconds_to_lease(pool, quiet) <= 2 * alone
            await asyncio.sleep(1.3)


@simulated
async def test_one_tenants_replacements_do_not_go_before_anothers_lease(make, backend):
    loud, quiet = Group("loud"), Group("quiet")
    pool = shared(make(warm=0), loud, quiet)
    await asyncio.gather(*(pool.lease(group=loud) for _ in range(15)))
    for sandbox in backend.live:
        sandbox.vanish()
    await asyncio.sleep(0.5)
    replacements = [await queued(session.kernel()) for session in await pool.sessions()]
    assert await seconds_to_lease(pool, quiet) <= START_SECONDS
    await asyncio.gather(*replacements)


@simulated
async def test_refusal_says_whose_limit_it_was_and_nothing_of_the_others(make, backend):
    acme, other = Group("acme", max_sessions=2), Group("other")
    pool = shared(make(max_sessions=3), acme, other)
    for _ in range(2):
        await pool.lease(group=acme)
    with pytest.raises(PoolBusy, match=r"2 of 2 leased.*limit of the tenant 'acme'") as caught:
        await pool.lease(group=acme)
    assert caught.value.limit == "tenant"

    over_quota = await queued(pool.lease(group=acme))
    spare = await pool.lease(group=other)  # not held up by the waiter before it
    with pytest.raises(PoolBusy, match=r"'other' has 1 leased.*service's limit, max_s") as caught:
        await pool.lease(group=other)
    assert (caught.value.limit, caught.value.leased) == ("pool", 1)
    assert "Close sessions" not in str(caught.value)
    assert isinstance(over_quota.exception(), PoolBusy)

    spare.end()
    raised = await queued(pool.lease(group=acme))
    acme.max_sessions = 3
    pool.set_groups([acme, other], lambda key: None)
    assert (await raised).group is acme
    assert (acme.leased, acme.waiting, pool.stats_now(other).leased) == (3, 0, 0)


@simulated
async def test_tenant_sees_and_uses_only_its_allowed_profiles(make, backend):
    acme = Group("acme", profiles=())
    pool = shared(make(profiles=LARGE), acme)
    for name in ("large", "missing"):
        with pytest.raises(ProfileNotAllowed, match=r"'acme' may not use.*It may use: default\.$"):
            await pool.lease(arguments=LeaseArguments(name), group=acme)
        with pytest.raises(ProfileNotAllowed):
            await pool.describe(name, acme)
    assert list(pool.stats_now(acme).profiles) == ["default"]


@simulated
async def test_sandbox_that_got_a_cancelled_leases_env_is_never_handed_out_again(make, backend):
    pool = make(warm=1)
    for turns in range(12):
        await pool.wait()
        leasing = asyncio.ensure_future(pool.lease(env={"SECRET": "x"}))
        for _ in range(turns):
            await asyncio.sleep(0)
        leasing.cancel()
        await asyncio.wait([leasing])
        async with pool.lease() as session:
            assert "environment" not in backend.sandboxes[session.sandbox_id].calls
    assert any("environment" in sandbox.calls for sandbox in backend.sandboxes.values())


async def room_for(wanted, held, long_idle=(), **limits):
    """The indexes of `held`, all idle and the longest first, that would be put to sleep."""
    admission = Admission(limits.get("slots", 100), limits.get("memory", 100), 10)
    for slot in held:
        await admission.enter(slot, 0)
    waiters = [await queued(admission.enter(slot, 30)) for slot in wanted]
    before = (admission.taken, admission.memory)
    chosen = admission.to_free(held, [held[n] for n in long_idle], [])
    assert (admission.taken, admission.memory) == before
    admission.dismiss()
    await asyncio.gather(*waiters)
    return [held.index(slot) for slot in chosen]


def slots(group, *sizes):
    return [Slot(group, "default", size) for size in sizes]


async def test_room_is_made_for_a_large_request_by_as_many_small_ones_as_it_needs():
    group = Group()
    assert await room_for(slots(group, 3), slots(group, 1, 1, 1, 1), memory=5) == [0, 1]


async def test_room_is_taken_from_the_tenant_that_holds_the_most():
    a, b, c = Group(), Group(), Group()
    assert await room_for(slots(c, 1), slots(a, 1) + slots(b, 1, 1, 1), slots=4) == [1]


async def test_tenant_at_its_quota_makes_room_only_among_its_own():
    a, b = Group(max_sessions=1), Group()
    assert await room_for(slots(a, 1), slots(b, 1, 1) + slots(a, 1), long_idle=[0, 1]) == [2]


@pytest.mark.parametrize(("long_idle", "expected"), [([], [1, 2]), ([0], [1, 2, 0])])
async def test_flood_puts_a_smaller_tenants_session_to_sleep_only_if_long_idle(long_idle, expected):
    quiet, loud = Group(), Group()
    held = slots(quiet, 1) + slots(loud, 1, 1)
    assert await room_for(slots(loud, 1, 1, 1, 1), held, long_idle, slots=3) == expected
