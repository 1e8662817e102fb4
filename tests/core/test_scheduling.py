"""The queue, the clocks and every cancellation point, on a fake backend in virtual time."""

import asyncio
import itertools

import pytest

from kernelpool import BackendError, Closed, Limits, PoolBusy
from support.fake_backend import START_SECONDS
from support.simulation import now, queued, simulate, simulated


@simulated
async def test_waiters_are_served_in_order_and_a_newcomer_cannot_overtake(make, backend):
    pool, order = make(max_sessions=1), []

    async def turn(name):
        async with pool.lease():
            order.append(name)

    holder = await pool.lease()
    waiters = [await queued(turn(n)) for n in range(6)]
    waiters.pop(2).cancel()
    await holder.close()
    await asyncio.gather(turn("newcomer"), *waiters)
    assert order == [0, 1, 3, 4, 5, "newcomer"]


@simulated
async def test_waiter_cancelled_just_after_it_was_chosen_passes_its_slot_on(make, backend):
    pool = make(max_sessions=1)
    holder = await pool.lease()
    for turns in range(8):
        chosen, behind = await queued(pool.run("hang")), await queued(pool.lease())
        await holder.close()
        for _ in range(turns):
            await asyncio.sleep(0)
        chosen.cancel()
        holder = await behind


@simulated
async def test_wait_for_a_slot_is_bounded_in_time(make, backend):
    pool = make(max_sessions=2)
    await pool.lease("a")
    await pool.lease()
    start = now()
    with pytest.raises(PoolBusy, match=r"30 s \(2 of 2 leased.*max_sessions") as caught:
        await pool.lease()
    assert now() - start == pytest.approx(30, abs=1)
    assert (caught.value.leased, caught.value.max_sessions, caught.value.waiting) == (2, 2, 0)


@simulated
async def test_queue_holds_256_by_default_and_closing_wakes_them(make, backend):
    pool = make(max_sessions=1)
    await pool.lease()
    waiters = [await queued(pool.lease()) for _ in range(256)]
    start = now()
    with pytest.raises(PoolBusy, match="queue is full"):
        await pool.lease()
    assert now() == start
    await pool.close()
    assert {type(o) for o in await asyncio.gather(*waiters, return_exceptions=True)} == {Closed}


@simulated
async def test_callers_that_race_for_a_key_share_one_slot(make, backend):
    pool = make(max_sessions=1, max_waiting=1)
    holder = await pool.lease()
    first, *others = [await queued(pool.lease("key")) for _ in range(4)]
    first.cancel()
    await asyncio.sleep(1)
    await holder.close()
    assert len(set(await asyncio.gather(*others))) == 1


@simulated
async def test_default_size_is_what_the_engine_holds_at_half_the_limit(make, backend):
    assert (await make().stats()).max_sessions == 16
    assert (await make(limits=Limits(memory="64g")).stats()).max_sessions == 1


@simulated
async def test_burst_of_leases_does_not_start_everything_at_once(make, backend):
    pool = make(warm=0)
    sessions = await asyncio.gather(*(pool.lease() for _ in range(16)))
    assert 1 < backend.most_starting <= 4
    await asyncio.sleep(10)
    assert {sandbox.id for sandbox in backend.live} == {s.sandbox_id for s in sessions}


@simulated
async def test_replacement_goes_before_new_leases(make, backend):
    pool = make(warm=0)
    session = await pool.lease()
    newcomers = [await queued(pool.lease()) for _ in range(12)]
    await session.run("crash")
    await session.run("ok")
    assert sum(newcomer.done() for newcomer in newcomers) < 4
    await asyncio.gather(*newcomers)


@simulated
async def test_deadline_counts_from_the_cells_own_start(make, backend):
    session = await make(timeout=10, on_timeout="interrupt").lease()
    start = now()
    results = await asyncio.gather(session.run("hang"), session.run("hang", timeout=5))
    assert [result.status for result in results] == ["timeout"] * 2
    assert now() - start == pytest.approx(15)


@simulated
async def test_each_kind_of_use_puts_off_the_idle_end(make, backend):
    pool = make()
    session = await pool.lease("key")
    uses = (lambda: session.run("ok"), session.files.list, session.variables, session.reset)
    for use in (*uses, lambda: pool.lease("key")):
        await asyncio.sleep(899)
        await use()
    await asyncio.sleep(899)
    assert await pool.sessions() == [session]
    await asyncio.sleep(2)
    assert await pool.sessions() == []


@simulated
async def test_lease_with_no_idle_timeout_lasts(make, backend):
    session = await make(idle_timeout=None).lease()
    await asyncio.sleep(10**6)
    assert (await session.run("ok")).state == "kept"


@simulated
async def test_lifetime_is_not_put_off_and_frees_the_slot_and_is_told_once(make, backend):
    pool = make(max_sessions=1, max_lifetime=20)
    session = await pool.lease("key")
    waiter = await queued(pool.run("ok"))
    await asyncio.sleep(15)
    await session.reset()
    await asyncio.sleep(7)
    assert waiter.result().ok
    session = await pool.lease("key")
    assert [(await session.run("ok")).state for _ in range(2)] == ["lost", "kept"]


@simulated
async def test_key_that_was_closed_on_purpose_comes_back_with_no_notice(make, backend):
    pool = make()
    await (await pool.lease("key")).close()
    assert (await (await pool.lease("key")).run("ok")).notice is None


@simulated
async def test_failing_engine_is_retried_with_backoff_and_recovers_unaided(make, backend):
    pool = make(warm=1, max_sessions=2, max_waiting=0)
    session = await pool.lease()
    backend.broken = True
    assert (await session.run("crash")).status == "crashed"
    await asyncio.sleep(600)
    assert backend.attempts < 300
    for call in (pool.lease, pool.wait, lambda: session.run("ok")):
        with pytest.raises(BackendError, match="engine is down"):
            await call()
    stats = await pool.stats()
    assert stats.start_failures > 0
    assert "engine is down" in stats.last_failure

    backend.broken = False
    await asyncio.sleep(10)
    assert (await pool.stats()).warm == 1
    assert (await session.run("ok")).ok
    await pool.lease()
    with pytest.raises(PoolBusy) as caught:
        await pool.lease()
    assert "engine is down" in caught.value.last_failure


@simulated
async def test_start_that_fails_once_fails_no_waiting_lease(make, backend):
    pool = make(warm=0, max_sessions=20)
    await pool.wait()
    backend.passing_failures = 1
    assert len(set(await asyncio.gather(*(pool.lease() for _ in range(20))))) == 20
    assert (await pool.stats()).start_failures == 1


@simulated
async def test_dead_engine_fails_every_waiting_lease_after_a_few_tries(make, backend):
    pool = make(warm=0, max_sessions=20)
    await pool.wait()
    backend.broken, start = True, now()
    outcomes = await asyncio.gather(*(pool.lease() for _ in range(20)), return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {BackendError}
    assert now() - start < 4 * START_SECONDS


@simulated
async def test_wait_for_a_sandbox_is_counted_and_bounded(make, backend):
    pool = make(warm=0, max_sessions=40, start_timeout=4.5 * START_SECONDS)
    await pool.wait()
    leases, start = [await queued(pool.lease()) for _ in range(40)], now()
    assert (await pool.stats()).waiting == 40
    outcomes = await asyncio.gather(*leases, return_exceptions=True)
    refused = [outcome for outcome in outcomes if isinstance(outcome, PoolBusy)]
    assert now() - start == pytest.approx(4.5, abs=0.1)
    assert 0 < len(refused) < 40
    assert "no sandbox was ready in 4.5 s" in str(refused[0])
    stats = await pool.stats()
    assert (stats.waiting, stats.leased) == (0, 40 - len(refused))


@simulated
async def test_first_result_of_a_session_that_began_empty_says_so(make, backend):
    pool = make()
    session = await pool.lease("key")
    await session.variables()
    assert [(await session.run(code)).new_session for code in ("crash", "ok")] == [True, False]
    await session.reset()
    assert not (await session.run("ok")).new_session
    await asyncio.sleep(1000)
    assert (await (await pool.lease("key")).run("ok")).new_session
    assert (await pool.run("ok")).new_session


@simulated
async def test_callers_that_race_to_describe_share_one_sandbox(make, backend):
    pool = make()
    assert len(set(await asyncio.gather(*(pool.describe() for _ in range(20))))) == 1
    assert (await pool.stats()).ends == {"described": 1}


@simulated
async def test_interrupt_ends_a_cells_wait_for_a_replacement(make, backend):
    session = await make(warm=0).lease()
    await session.run("crash")
    waiting, start = await queued(session.run("ok")), now()
    await session.interrupt()
    assert "before it began" in (await waiting).notice
    assert now() == start


@simulated
async def test_opening_that_failed_can_be_tried_again(make, backend):
    pool, backend.broken = make(), True
    with pytest.raises(BackendError):
        await pool.lease()
    backend.broken = False
    assert (await pool.run("ok")).ok


@simulated
async def test_warm_sandbox_that_died_unnoticed_costs_the_lease_no_cell(make, backend):
    pool = make(warm=1)
    await pool.wait()
    backend.live[0].vanish()
    assert (await pool.run("ok")).status == "ok"


async def conversation(pool):
    """Passes through every await of a pool's life."""
    async with pool.lease() as session:
        await session.run("ok", on_output=lambda output: None)
        await session.run("crash")
        await session.files.write("f", "x")
        await session.run("stubborn", timeout=1)
        await session.variables()
        await session.reset()
    await pool.run("hang", timeout=1)
    await pool.wait()


async def disturbed(make, backend, turn, how, broken):
    """Disturb a conversation at one turn of the loop. False if it was over by then."""
    pool, loop = make(warm=1, max_sessions=1), asyncio.get_running_loop()
    backend.broken = broken
    task, turns, closing = asyncio.create_task(conversation(pool)), itertools.count(), []

    def on_turn():
        if next(turns) == turn and not task.done():
            if how == "cancel":
                task.cancel()
            elif how == "close":
                closing.append(loop.create_task(pool.close()))
            else:
                for sandbox in backend.live:
                    sandbox.vanish()

    loop.clock.on_turn = on_turn
    await asyncio.wait([task])
    loop.clock.on_turn, backend.broken = None, False
    allowed = {"close": (Closed,), "cancel": (), "vanish": (BackendError,)}[how]
    if not task.cancelled() and (error := task.exception()):
        assert isinstance(error, allowed + (BackendError,) * broken), (turn, error)
    if closing:
        await closing[0]
    else:
        await asyncio.sleep(10)
        assert await pool.sessions() == []
        assert (await pool.run("ok")).ok
        await asyncio.sleep(10)
        assert len(backend.live) == 1
    return next(turns) > turn


@pytest.mark.parametrize("broken", [False, True], ids=["engine-up", "engine-down"])
@pytest.mark.parametrize("how", ["cancel", "close", "vanish"])
def test_disturbance_at_every_turn_of_the_loop_leaks_nothing(how, broken):
    turn = 0
    while simulate(disturbed, turn=turn, how=how, broken=broken):
        turn += 1
    assert turn > (5 if broken else 50)
