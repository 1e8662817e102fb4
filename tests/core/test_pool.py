"""The pool on real containers. Its finer scheduling is in test_scheduling.py."""

import asyncio
import gc
import threading

import pytest

from kernelpool import AsyncSession, Closed, LimitExceeded, Pool, PoolBusy
from support.cells import SEGFAULT, SLEEP, evaluate, in_thread, running
from support.waiting import eventually


def test_warm_pool_is_filled_leased_from_and_refilled(containers, make_pool):
    pool = make_pool(warm=2)
    pool.wait()
    warm = containers()
    assert len(warm) == pool.stats().warm == 2

    session = pool.lease()
    assert session.sandbox_id in warm
    session.run("1")
    session.run(SEGFAULT)
    session.run("1")
    pool.wait()
    stats = pool.stats()
    assert (stats.backend, stats.warm, stats.starting, stats.leased) == ("docker", 2, 0, 1)
    assert (stats.leases, stats.cells, stats.started, stats.destroyed) == (1, 3, 4, 1)
    assert (stats.ends, stats.start_failures, stats.last_failure) == ({"crashed": 1}, 0, None)
    assert pool.sessions() == [session]

    cell = running(session)
    pool.close()
    assert containers() == set()
    assert cell.result().status == "interrupted"
    assert pool.stats().destroyed == 4
    for call in (pool.lease, pool.wait, lambda: pool.run("1"), lambda: session.run("1")):
        with pytest.raises(Closed) as caught:
            call()
        assert caught.value.reason == "pool_closed"
    pool.close()


def test_full_pool_queues_a_caller_and_refuses_the_next(make_pool):
    pool = make_pool(max_sessions=1, max_waiting=1, lease_timeout=60)
    holder = pool.lease("holder")
    waiter = in_thread(pool.run, "'served'")
    eventually(lambda: pool.stats().waiting == 1)
    with pytest.raises(PoolBusy, match="1 of 1 leased, 1 waiting"):
        pool.lease()
    assert pool.lease("holder") is holder
    holder.close()
    assert waiter.result().value == "'served'"


def test_idle_lease_ends_but_not_during_a_cell_and_its_key_hears_of_it(containers, make_pool):
    pool = make_pool(warm=0, idle_timeout=1.5)
    session = pool.lease("chat")
    assert session.run("import time; x = 1; time.sleep(2)").ok
    eventually(lambda: not containers())
    assert pool.get("chat") is None
    with pytest.raises(Closed, match=r"1\.5 s") as caught:
        session.run("x")
    assert caught.value.reason == "idle"

    session = pool.lease("chat")
    result = session.run("x")
    assert (result.error.name, result.state, result.workspace) == ("NameError", "lost", "lost")
    assert "1.5 s without use" in result.notice


def test_lifetime_ends_a_running_cell(make_pool):
    session = make_pool(max_lifetime=1.5).lease()
    result = session.run(SLEEP)
    assert (result.status, result.state) == ("interrupted", "lost")
    assert "1.5 s lifetime" in result.notice
    with pytest.raises(Closed) as caught:
        session.run("1")
    assert caught.value.reason == "lifetime"


def test_threads_that_race_for_one_key_share_one_session_and_lose_no_cell(pool):
    barrier = threading.Barrier(8)
    before = pool.stats().leases

    def turn(n):
        barrier.wait()
        session = pool.lease("raced")
        for _ in range(10):
            result = session.run(f"count = globals().get('count', 0) + 1; print({n})")
            assert result.stdout == f"{n}\n"
        return session

    (session,) = {racer.result() for racer in [in_thread(turn, n) for n in range(8)]}
    assert evaluate(session, "count") == 80
    assert pool.stats().leases == before + 1
    session.close()


async def test_blocking_api_works_inside_a_running_loop(pool):
    with pool.lease() as session:
        assert evaluate(session, "x = 1; x") == 1
        assert await asyncio.to_thread(evaluate, session, "x") == 1


def test_call_from_another_event_loop_is_refused_and_harms_nothing(pool, session):
    other = AsyncSession(session._core, None)
    for call in (lambda: other.run("1"), other.files.list, other.close, pool._core.close):
        with pytest.raises(RuntimeError, match="event loop that opened it"):
            asyncio.run(call())
    assert session.run("1").value == "1"


def test_bad_argument_to_run_costs_no_sandbox(pool):
    before = pool.stats().leases
    with pytest.raises(TypeError, match="text"):
        pool.run(b"1")
    with pytest.raises(ValueError, match="timeout"):
        pool.run("1", timeout=0)
    with pytest.raises(LimitExceeded):
        pool.run("é" * (2**21 + 1))
    with pytest.raises(TypeError, match="on_output"):
        pool.run("1", on_output=[])
    assert pool.stats().leases == before


def test_forgotten_pool_lasts_as_long_as_its_session_and_no_longer(containers, pool_options):
    threads = set(threading.enumerate())
    session = Pool(**pool_options).lease()
    gc.collect()
    assert session.run("1").ok
    del session
    gc.collect()
    assert containers() == set()
    eventually(lambda: set(threading.enumerate()) <= threads)
