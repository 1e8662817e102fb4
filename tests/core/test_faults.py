"""Faults around the pool: of its containers, its callers and its process."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import types

import pytest

from kernelpool import Closed
from support.cells import evaluate, running
from support.containers import exists, remove
from support.waiting import eventually


def test_warm_container_removed_from_outside_is_replaced_and_never_leased(containers, make_pool):
    pool = make_pool()
    (warm,) = containers()
    remove(warm)
    eventually(lambda: pool.stats().ends == {"died_warm": 1})
    eventually(lambda: pool.stats().warm == 1)
    result = pool.run("1")
    assert (result.status, result.state, result.notice) == ("ok", "kept", None)


def test_leased_container_removed_from_outside(session):
    session.files.write("f", "1")
    cell = running(session)
    remove(session.sandbox_id)
    result = cell.result()
    assert (result.status, result.state, result.workspace) == ("crashed", "lost", "lost")
    assert result.exit_code != 0
    assert "removed" in result.notice
    assert session.files.list() == []

    idle = session.sandbox_id
    remove(idle)
    eventually(lambda: session.sandbox_id != idle)
    result = session.run("1")
    assert (result.status, result.state, result.workspace) == ("ok", "lost", "lost")
    assert "removed" in result.notice


def test_two_pools_leave_each_other_alone(make_pool, session):
    evaluate(session, "x = 1")
    with make_pool() as other:
        assert other.sessions() == []
        assert other.run("'x' in globals()").value == "False"
    assert evaluate(session, "x") == 1


async def cancelled_at(n, call):
    """Run `call()`, and cancel it where it waits for the nth time. False if it ended before."""

    @types.coroutine
    def drive():
        steps, error = call().__await__(), None
        for waits in itertools.count():
            try:
                awaited = steps.throw(error) if error else next(steps)
            except StopIteration:
                return
            if waits == n:
                asyncio.current_task().cancel()
            try:
                error = None
                yield awaited
            except asyncio.CancelledError as cancellation:
                error = cancellation

    async def work():
        await drive()

    task = asyncio.create_task(work())
    await asyncio.wait([task])
    return task.cancelled() or task.result() is not None


async def test_session_call_cancelled_at_any_await_leaves_it_whole(make_async_pool, tmp_path):
    session = await make_async_pool().lease()
    data = os.urandom(3 * 2**20)
    await session.files.write("f", data)
    await session.run("import os, time; x = 1")
    calls = [
        lambda: session.run("time.sleep(0.05)"),
        lambda: session.run("print(1); time.sleep(0.05); 2", on_output=lambda _: None),
        session.variables,
        session.files.list,
        lambda: session.files.write("f", data),
        lambda: session.files.read("f"),
        lambda: session.files.download("f", tmp_path / "f"),
    ]
    for call in calls:
        n = 0
        while await cancelled_at(n, call):
            n += 1
            result = await session.run("x, os.listdir()")
            assert (result.value, result.stdout, result.notice) == ("(1, ['f'])", "", None)
            assert await session.files.read("f") == data
            assert [path.read_bytes() == data for path in tmp_path.iterdir()] in ([], [True])
        assert n > 0


async def test_pool_call_cancelled_at_any_await_leaks_nothing(containers, make_async_pool):
    pool = make_async_pool(warm=0, max_sessions=1)
    n = 0
    while await cancelled_at(n, lambda: pool.run("1")):
        n += 1
        assert await pool.sessions() == []
    assert n >= 2
    assert await cancelled_at(0, pool.close)
    await pool.close()
    assert containers() == set()


@pytest.mark.parametrize("moment", ["at-once", "container-exists", "lease-waits"])
async def test_close_that_races_creation_leaves_nothing(containers, make_async_pool, moment):
    pool = make_async_pool(warm=2, setup="import time; time.sleep(0.5)")
    if moment == "lease-waits":
        await pool.lease()
    callers = [asyncio.create_task(pool.lease()) for _ in range(3)]
    await asyncio.sleep(0)
    if moment != "at-once":
        await asyncio.to_thread(eventually, lambda: len(containers()) > (moment == "lease-waits"))
    await pool.close()
    assert containers() == set()
    outcomes = await asyncio.gather(*callers, return_exceptions=True)
    assert any(isinstance(outcome, Closed) for outcome in outcomes)
    assert all(isinstance(o, Closed) or o.sandbox_id is None for o in outcomes), outcomes


FORKER = """
import os, sys
from kernelpool import Closed, Pool

pool = Pool(warm=1, preload=())
session = pool.lease()
session.run("x = 1")
if os.fork() == 0:
    for call in (pool.lease, session.files.list, lambda: session.run("x = 2")):
        try:
            call()
        except Closed as closed:
            print(closed.reason, end=" ")
    session.close()
    pool.close()
    with Pool(warm=1, preload=()) as own:
        print(own.run("6 * 7").value, end=" ")
    sys.exit()
os.wait()
print(session.run("x").value, session.sandbox_id, flush=True)
if os.fork() == 0:
    print("lingering", flush=True)
sys.stdin.read()
"""


def test_forked_child_can_neither_use_nor_harm_nor_prolong_the_pool():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FORKER], **pipes) as owner:
        *words, container = owner.stdout.readline().split()
        assert words == ["forked", "forked", "forked", "42", "1"]
        assert owner.stdout.readline() == "lingering\n"
        assert exists(container)
        owner.send_signal(signal.SIGKILL)
        eventually(lambda: not exists(container))
