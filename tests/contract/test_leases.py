"""Keys, the end of a lease, and what one lease can see of another."""

import pytest

from kernelpool import Closed
from support.cells import PROCESSES, evaluate, in_thread, running, value_of

PLACES = ["/workspace/marker", "/tmp/marker", "/dev/shm/marker"]
LEAVE_MARKS = f"""
import json, os, subprocess
marker = json.marker = os.environ['MARKER'] = 'here'
for place in {PLACES}: open(place, 'w').close()
_ = subprocess.Popen(['sleep', '602'], start_new_session=True)
"""
FIND_MARKS = f"""{PROCESSES}
import json, os
['marker' in globals(), hasattr(json, 'marker'), 'MARKER' in os.environ,
 any('602' in command for command in _found), *map(os.path.exists, {PLACES})]
"""


def test_key_names_one_session_until_it_is_closed(pool):
    key = "team/chat 42?é#%2F"
    assert pool.get(key) is None
    racers = [in_thread(pool.lease, key) for _ in range(4)]
    sessions = [racer.result() for racer in racers]
    evaluate(sessions[0], "turns = 1")
    assert [evaluate(session, "turns") for session in sessions] == [1] * 4

    with pool.lease(key) as session:
        evaluate(session, "turns += 1")
    assert session.key == key
    assert evaluate(pool.get(key), "turns") == 2
    assert [listed.key for listed in pool.sessions()].count(key) == 1

    session.close()
    assert pool.get(key) is None
    assert key not in [listed.key for listed in pool.sessions()]
    with pytest.raises(Closed):
        session.run("turns")
    again = pool.lease(key)
    assert evaluate(again, "'turns' in globals()") is False
    again.close()


@pytest.mark.parametrize("key", ["", "k" * 257, "two\nlines"], ids=["empty", "long", "newline"])
def test_bad_key_is_refused(pool, key):
    with pytest.raises(ValueError, match="key"):
        pool.lease(key)


def test_nothing_passes_from_one_lease_to_another(pool, shared_session):
    with pool.lease() as first:
        assert first.key is None
        evaluate(first, LEAVE_MARKS)
        assert evaluate(first, FIND_MARKS) == [True] * 7
        assert evaluate(shared_session, FIND_MARKS) == [False] * 7
    with pytest.raises(Closed):
        first.run("1")
    assert value_of(pool.run(FIND_MARKS)) == [False] * 7


def test_lease_that_ends_mid_cell_is_interrupted_and_then_closed(session):
    cell = running(session)
    session.close()
    result = cell.result()
    assert (result.status, result.exit_code, result.state) == ("interrupted", 130, "lost")
    assert result.stdout == "started\n"
    for call in (session.variables, session.reset, session.files.list, lambda: session.run("1")):
        with pytest.raises(Closed):
            call()
    session.close()


def test_run_takes_a_timeout_and_streams_and_leaves_no_session(pool):
    before, seen = len(pool.sessions()), []
    result = pool.run("print('started')\nwhile True: pass", timeout=1, on_output=seen.append)
    assert (result.status, result.exit_code) == ("timeout", 124)
    assert "".join(output["text"] for output in seen) == "started\n"
    assert len(pool.sessions()) == before
