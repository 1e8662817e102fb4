"""Tools that take long, and tools through the changes of a lease."""

import asyncio
import gc
import threading

import pytest

from kernelpool.kernel_image.guest.tunnels import TOOLS_SOCKET
from kernelpool.limits import MAX_TOOL_CALLS
from support.cells import SEGFAULT, evaluate, in_thread, value_of
from support.waiting import eventually

MANY = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(20) as workers: answers = list(workers.map(tools.wait, range(20)))
answers
"""

#: Goes round the stubs, as a hostile cell would.
BY_HAND = f"""
import socket
with socket.socket(socket.AF_UNIX) as connection:
    connection.connect({TOOLS_SOCKET!r})
    call = b'{{"name": "name", "args": [], "kwargs": {{}}}}'
    connection.sendall(len(call).to_bytes(8, 'big') + call)
    answer = connection.makefile().readline()
answer
"""


class Gate:
    def __init__(self):
        self.entered, self.cancelled, self.open = [], threading.Event(), threading.Event()

    def plain(self, n=0):
        self.entered.append(n)
        self.open.wait(120)
        return n

    async def waiting(self, n=0):
        self.entered.append(n)
        try:
            await asyncio.shield(asyncio.wrap_future(in_thread(self.open.wait, 120)))
        except asyncio.CancelledError:
            self.cancelled.set()
            raise
        return n

    async def blocking(self, n=0):
        return self.plain(n)


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open.set()


def test_deadline_holds_while_a_tool_runs_and_its_late_answer_goes_nowhere(pool, gate):
    with pool.lease(tools={"wait": gate.plain}) as session:
        assert session.run("tools.wait(1)", timeout=1).status == "timeout"
        gate.open.set()
        assert evaluate(session, "tools.wait(2)") == 2


@pytest.mark.parametrize("stop", ["interrupt", "close"])
def test_async_tool_is_cancelled_when_its_cell_is_stopped(pool, gate, stop):
    with pool.lease(tools={"wait": gate.waiting}) as session:
        cell = in_thread(session.run, "tools.wait()")
        eventually(lambda: gate.entered)
        getattr(session, stop)()
        assert cell.result().status == "interrupted"
        assert gate.cancelled.wait(60)


@pytest.mark.parametrize(("kind", "at_once"), [("plain", 8), ("waiting", 8), ("blocking", 1)])
def test_busy_tools_are_capped_and_stall_no_other_session(pool, gate, kind, at_once):
    with (
        pool.lease(tools={"wait": getattr(gate, kind)}) as busy,
        pool.lease(tools={"double": lambda n: 2 * n}) as other,
    ):
        cell = in_thread(busy.run, MANY)
        eventually(lambda: len(gate.entered) >= at_once)
        assert evaluate(other, "sum(tools.double(n) for n in range(20))") == 380
        assert len(gate.entered) == at_once
        gate.open.set()
        assert value_of(cell.result()) == list(range(20))


def test_calls_that_were_given_up_cannot_pile_up_threads(pool, gate):
    code = f"""
import signal
signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
for n in range({3 * MAX_TOOL_CALLS}):
    try: signal.setitimer(signal.ITIMER_REAL, 0.03); tools.wait(n)
    except ZeroDivisionError: pass
"""
    with pool.lease(tools={"wait": gate.plain}) as session:
        eventually(lambda: evaluate(session, code) or len(gate.entered) >= MAX_TOOL_CALLS)
        assert len(gate.entered) == MAX_TOOL_CALLS


def test_tools_survive_a_crash_and_a_reset(pool):
    with pool.lease(tools={"name": lambda: "ann"}) as session:
        assert session.run(SEGFAULT).status == "crashed"
        assert evaluate(session, "tools.name()") == "ann"
        result = session.run(f"import os; os.remove({TOOLS_SOCKET!r}); tools.name()")
        assert "until the session is reset" in result.error.value
        session.reset()
        assert evaluate(session, "tools.name()") == "ann"
        assert session.variables() == []


def test_tools_and_their_aliases_survive_sleep_but_are_not_stored(make_pool, tmp_path):
    pool = make_pool(store=tmp_path, max_sessions=1)
    code = "alias = tools.name\ndef greet(): return 'hi ' + tools.name()"
    evaluate(pool.lease("ann", tools={"name": lambda: "ann"}), code)
    pool.run("'takes the only slot'")
    assert pool.sessions() == []
    gc.collect()
    assert evaluate(pool.lease("ann"), "greet(), alias()") == ("hi ann", "ann")
    pool.close()

    pool = make_pool(store=tmp_path)
    assert pool.lease("ann").run("greet()").error.name == "NameError"
    assert evaluate(pool.lease("ann", tools={"name": lambda: "again"}), "greet()") == "hi again"


def test_leasing_a_live_key_keeps_replaces_or_removes_its_tools(pool):
    session = pool.lease("rebinding", tools={"name": lambda: "ann", "old": lambda: 1})
    evaluate(session, "name, old = tools.name, tools.old")
    assert evaluate(pool.lease("rebinding"), "tools.name()") == "ann"
    pool.lease("rebinding", tools={"name": lambda: "ben"})
    assert evaluate(session, "tools.name(), name()") == ("ben", "ben")
    assert "no tool 'old'" in session.run("old()").error.value
    pool.lease("rebinding", tools={})
    assert session.run("tools").error.name == "NameError"
    assert "no tool 'name'" in session.run("name()").error.value
    session.close()


def test_tools_reach_no_fork_and_no_later_lease_of_the_key(pool):
    session = pool.lease("owner", tools={"name": lambda: "ann"})
    evaluate(session, "alias = tools.name")
    with session.fork() as fork:
        assert "no tool 'name'" in fork.run("alias()").error.value
        assert fork.run("tools").error.name == "NameError"
    assert "ann" in evaluate(session, BY_HAND)
    session.close()
    later = pool.lease("owner")
    assert "no tool 'name'" in evaluate(later, BY_HAND)
    later.close()


def test_two_leases_with_one_name_each_get_their_own(pool):
    with (
        pool.lease(tools={"name": lambda: "ann"}) as ann,
        pool.lease(tools={"name": lambda: "ben"}) as ben,
    ):
        assert [evaluate(s, "tools.name()") for s in (ann, ben, ann)] == ["ann", "ben", "ann"]
