"""Stopping a cell gently: interrupt(), on_timeout="interrupt", cancellation, Ctrl-C, callbacks."""

import asyncio
import contextlib
import os
import signal

import pytest

from kernelpool import Pool
from support.cells import GATED, LOOP, PROCESSES, SLEEP, STUBBORN, evaluate, in_thread, running
from support.waiting import eventually

WAITS = {
    "sleep": SLEEP,
    "loop": LOOP,
    "await": "import asyncio; print('started'); await asyncio.sleep(600)",
    "sleep-after-await": "import asyncio; await asyncio.sleep(0)\n" + SLEEP,
    "asyncio.run": "import asyncio; print('started'); asyncio.run(asyncio.sleep(600))",
    "lock": "import threading; print('started'); threading.Event().wait()",
    "child": "import subprocess; subprocess.run('echo started; exec sleep 603', shell=True)",
    "os.system": "import os; os.system('echo started; exec sleep 603')",
    "shell": "!echo started; sleep 603",
    "prints": "import sys\nwhile True: print('a'); print('b', file=sys.stderr)",
    "displays": "while True: display({'text/html': 'x' * 100_000}, raw=True)",
    "swallows-one": f"try: exec({SLEEP!r})\nexcept: time.sleep(600)",
}


@pytest.fixture(scope="module")
def gentle(pool_options):
    options = pool_options | {"on_timeout": "interrupt"}
    with Pool(**options) as pool, pool.lease() as session:
        yield session


@pytest.mark.parametrize("code", WAITS.values(), ids=WAITS)
def test_interrupt_ends_any_wait_and_keeps_the_variables(gentle, code):
    evaluate(gentle, "x = 1")
    cell = running(gentle, code)
    gentle.interrupt()
    result = cell.result()
    assert (result.status, result.exit_code, result.state) == ("interrupted", 130, "kept")
    assert evaluate(gentle, "x") == 1
    eventually(lambda: not any("603" in command for command in evaluate(gentle, PROCESSES)))


def test_interrupt_stops_the_running_cell_and_not_the_one_that_waits(gentle):
    first = running(gentle)
    second = in_thread(gentle.run, "import time; time.sleep(0.2)")
    gentle.interrupt()
    assert (first.result().status, second.result().status) == ("interrupted", "ok")


@pytest.mark.parametrize("seconds", [0.001, 0.5])
def test_timeout_by_interrupt_keeps_the_variables(gentle, seconds):
    evaluate(gentle, "x = 2")
    result = gentle.run(LOOP, timeout=seconds)
    assert (result.status, result.exit_code, result.state) == ("timeout", 124, "kept")
    assert "were kept" in result.notice
    assert evaluate(gentle, "x") == 2


def test_cell_that_ignores_sigint_is_replaced_after_the_grace(gentle):
    gentle.files.write("kept", "1")
    result = gentle.run(STUBBORN, timeout=0.5)
    assert (result.status, result.state, result.workspace) == ("timeout", "lost", "kept")
    assert gentle.files.read("kept") == b"1"


def test_kernel_that_the_interrupt_itself_kills_is_a_timeout_and_no_crash(gentle):
    result = gentle.run(STUBBORN.replace("SIG_IGN", "SIG_DFL"), timeout=1.5)
    assert (result.status, result.exit_code, result.state) == ("timeout", 124, "lost")
    assert result.notice.startswith("Timeout: ")


@contextlib.contextmanager
def ctrl_c(when, round_trip):
    def press():
        eventually(when)
        round_trip()  # a signal that comes just before a thread blocks does not wake it
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        in_thread(press)
        with pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_stops_the_cell_and_keeps_the_variables(shared_session):
    evaluate(shared_session, "x = 3")
    seen = []
    with ctrl_c(lambda: seen, shared_session.files.list):
        shared_session.run(SLEEP, on_output=seen.append)
    assert evaluate(shared_session, "x") == 3


def test_ctrl_c_gives_up_a_place_in_the_queue(make_pool):
    pool = make_pool(max_sessions=1, lease_timeout=60)
    with pool.lease() as holder:
        with ctrl_c(lambda: pool.stats().waiting, holder.files.list):
            pool.lease()
        eventually(lambda: not pool.stats().waiting, seconds=30)
    assert pool.sessions() == []


def fail(output):
    raise LookupError("from the callback")


def test_raising_on_output_reaches_the_caller_and_stops_the_cell(shared_session):
    evaluate(shared_session, "x = 4")
    with pytest.raises(LookupError, match="from the callback"):
        shared_session.run(SLEEP, on_output=fail)
    result = shared_session.run("x")
    assert (result.value, result.stdout, result.notice) == ("4", "", None)


def test_on_output_cannot_change_the_result(shared_session):
    result = shared_session.run("'mine'", on_output=lambda output: output["data"].clear())
    assert result.outputs[0]["data"] == {"text/plain": "'mine'"}


def test_stuck_on_output_delays_neither_the_deadline_nor_another_session(shared_session, session):
    first = session.sandbox_id

    def stuck(output):
        evaluate(shared_session, "1")
        eventually(lambda: session.sandbox_id != first)

    assert session.run(LOOP, timeout=0.5, on_output=stuck).status == "timeout"


async def test_async_callers_that_give_up(make_async_pool):
    session = await make_async_pool().lease()
    await session.run("x = 5")
    with pytest.raises(LookupError):
        await session.run(SLEEP, on_output=fail)

    printed = asyncio.Event()
    first = asyncio.create_task(session.run(GATED, on_output=lambda _: printed.set()))
    await printed.wait()
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(session.run("x = 'never'"), 0.05)
    await session.files.write("go", "")
    assert (await first).ok
    assert (await session.run("x")).value == "5"

    printed.clear()
    stubborn = asyncio.create_task(session.run(STUBBORN, on_output=lambda _: printed.set()))
    await printed.wait()
    stubborn.cancel()
    result = await session.run("'x' in globals()")
    assert (result.value, result.state) == ("False", "lost")
    assert "did not stop when asked" in result.notice
