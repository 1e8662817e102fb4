"""The table of a session's states, and the tasks that work for it in the background."""

import asyncio
import itertools
import logging
import re
from pathlib import Path

import pytest

from kernelpool import Closed
from kernelpool.session.lifecycle import TRANSITIONS, Lifecycle, State, Trigger
from kernelpool.tasks import Tasks

TABLE = """
            HAS_SANDBOX NEEDS_SANDBOX SUSPEND    SAVED     RESUME   LOADED    RESUME_FAILED CLOSE
ACTIVE      -           REPLACING     SUSPENDING -         -        -         -             CLOSED
REPLACING   ACTIVE      REPLACING     SUSPENDING -         -        -         -             CLOSED
SUSPENDING  ACTIVE      REPLACING     -          SUSPENDED -        -         -             CLOSED
SUSPENDED   -           -             -          -         RESUMING -         -             CLOSED
RESUMING    -           -             -          -         -        REPLACING SUSPENDED     CLOSED
CLOSED      -           -             -          -         -        -         -             -
"""
HEAD, *ROWS = (line.split() for line in TABLE.strip().splitlines())
EXPECTED = {row[0]: dict(zip(HEAD, row[1:], strict=True)) for row in ROWS}


@pytest.mark.parametrize(("state", "trigger"), list(itertools.product(State, Trigger)))
def test_each_trigger_in_each_state(state, trigger):
    lifecycle, expected = Lifecycle(state), EXPECTED[state.name][trigger.name]
    if expected == "-":
        with pytest.raises(RuntimeError, match=state.value):
            lifecycle.fire(trigger)
        assert lifecycle.state is state
    else:
        lifecycle.fire(trigger)
        assert lifecycle.state is State[expected]


def test_closed_session_says_why():
    lifecycle = Lifecycle(State.ACTIVE)
    lifecycle.close(Closed("It was idle.", "idle"))
    with pytest.raises(Closed, match="It was idle") as closed:
        lifecycle.check_open()
    assert closed.value.reason == "idle"


def test_diagram_in_the_manual_is_the_table():
    page = (Path(__file__).parents[2] / "docs/reference/architecture.md").read_text()
    assert set(re.findall(r"(\w+) --> (\w+): (.+)", page)) == {
        (state.value, target.value, trigger.value)
        for state, row in TRANSITIONS.items()
        for trigger, target in row.items()
        if target not in (state, State.CLOSED)
    }


@pytest.mark.parametrize(
    ("error", "awaited", "logged"),
    [(OSError(), False, True), (OSError(), True, False), (KeyError(), True, True)],
)
async def test_failure_that_no_caller_reports_is_logged_as_an_error(caplog, error, awaited, logged):
    async def fail():
        raise error

    tasks = Tasks()
    tasks.spawn(fail(), awaited=awaited)
    await tasks.wait()
    await asyncio.sleep(0)
    assert [r.exc_info[1] for r in caplog.records if r.levelno == logging.ERROR] == [error] * logged
