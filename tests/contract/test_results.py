"""What a cell gives back, and what it leaves for the next."""

import base64
import dataclasses
import json
import threading

import pytest

from kernelpool import Chart, LimitExceeded, Result, Table, Variable
from support.cells import GATED, SLEEP, evaluate, in_thread, running

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))


def test_result_of_a_plain_cell(shared_session):
    result = shared_session.run("import sys; print('é'); print('err', file=sys.stderr); 6 * 7")
    assert isinstance(result, Result)
    assert (result.status, result.ok, result.exit_code) == ("ok", True, 0)
    assert (result.state, result.workspace) == ("kept", "kept")
    assert (result.stdout, result.stderr, result.value) == ("é\n", "err\n", "42")
    assert (result.error, result.notice, result.truncated) == (None, None, False)
    assert (result.images, result.files) == ([], [])
    assert [o["output_type"] for o in result.outputs] == ["stream", "stream", "execute_result"]
    assert result.seconds > 0
    assert result.to_text() == "é\nerr\n42"
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.status = "error"


def test_variables_and_imports_last_from_cell_to_cell(shared_session):
    assert shared_session.run("import math; radius = 2").value is None
    assert evaluate(shared_session, "round(math.pi * radius**2, 2)") == 12.57


def test_setup_and_env_are_in_place(shared_session):
    assert evaluate(shared_session, "import os; PREPARED, os.environ['GREETING']") == (
        "yes",
        "hello",
    )


def test_exception_is_a_result_that_keeps_the_state(shared_session):
    result = shared_session.run("before = 1; print('so far'); {}['missing']")
    assert (result.status, result.ok, result.exit_code, result.state) == ("error", False, 1, "kept")
    assert (result.error.name, result.error.value) == ("KeyError", "'missing'")
    assert "{}['missing']" in result.error.traceback
    assert "\x1b" not in result.error.traceback
    assert result.stdout == "so far\n"
    assert evaluate(shared_session, "before") == 1


def test_sys_exit_ends_only_the_cell(shared_session):
    result = shared_session.run("import sys; before = 2; sys.exit(3)")
    assert (result.status, result.exit_code, result.error.name) == ("error", 3, "SystemExit")
    assert evaluate(shared_session, "before") == 2


def test_image_arrives_as_its_bytes(shared_session, tmp_path):
    result = shared_session.run(f"from IPython.display import Image; Image({PNG!r})")
    assert [(image.mime, image.data) for image in result.images] == [("image/png", PNG)]
    result.images[0].save(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes() == PNG
    assert base64.b64decode(result.to_dict()["images"][0]["data"]) == PNG


def test_to_dict_is_strict_json(shared_session):
    code = "from IPython.display import JSON; print('\\ud83d'); JSON({'mean': float('nan')})"
    plain = shared_session.run(code).to_dict()
    assert json.loads(json.dumps(plain, allow_nan=False, ensure_ascii=False).encode()) == plain
    assert plain["outputs"][-1]["data"]["application/json"] == {"mean": None}


def test_flood_keeps_its_head_and_tail(shared_session):
    result = shared_session.run("print('first'); print('y' * 5_000_000); print('last')")
    assert (result.ok, result.truncated, result.state) == (True, True, "kept")
    assert result.stdout.startswith("first\n")
    assert result.stdout.endswith("last\n")
    assert len(result.stdout) < 2**20 + 100
    assert len(result.to_text()) <= 8000
    assert result.notice in result.to_text()


def test_output_streams_to_the_callers_thread_while_the_cell_runs(shared_session):
    seen, threads = [], set()

    def on_output(output):
        threads.add(threading.current_thread())
        if not seen:
            shared_session.files.write("go", "")  # the cell cannot end before this
        seen.append(output)

    result = shared_session.run(GATED + "'end'", on_output=on_output)
    assert result.ok
    assert threads == {threading.current_thread()}
    assert "".join(output["text"] for output in seen[:-1]) == result.stdout == "started\n"
    assert seen[-1] == result.outputs[-1]


def test_second_cell_waits_for_the_first(shared_session):
    first = running(shared_session, GATED + "turn = 'first is done'")
    second = in_thread(shared_session.run, "turn")
    shared_session.files.write("go", "")
    assert first.result().ok
    assert second.result().value == "'first is done'"


def test_interrupt_stops_the_cell_and_keeps_the_state(shared_session):
    cell = running(shared_session, "before = 3\n" + SLEEP)
    shared_session.interrupt()
    result = cell.result()
    assert (result.status, result.exit_code, result.state) == ("interrupted", 130, "kept")
    assert result.stdout == "started\n"
    assert evaluate(shared_session, "before") == 3


def test_interrupt_with_no_cell_does_not_hit_the_next(shared_session):
    shared_session.interrupt()
    assert evaluate(shared_session, "import time; time.sleep(0.2); 'whole'") == "whole"


def test_variables_have_a_name_a_type_and_a_summary(shared_session):
    shared_session.run("answer = 42; many = list(range(5000)); _private = 1")
    found = {variable.name: variable for variable in shared_session.variables()}
    assert found["answer"] == Variable("answer", "int", "42")
    assert found["many"] == Variable("many", "list", "5,000 items")
    assert not {"_private", "In", "exit", "get_ipython"} & set(found)


def test_callers_mistakes_raise_and_cost_nothing(shared_session):
    sandbox = shared_session.sandbox_id
    with pytest.raises(ValueError, match="timeout"):
        shared_session.run("1", timeout=-1)
    with pytest.raises(LimitExceeded, match="4 MiB"):
        shared_session.run("#" * (4 * 2**20 + 1))
    assert shared_session.run("1").state == "kept"
    assert shared_session.sandbox_id == sandbox


def test_structured_result_has_its_tables_and_charts(pool, shared_session):
    code = """
import pyarrow
display({'application/vnd.plotly.v1+json': {'data': [], 'layout': {'title': 'Rain'}}}, raw=True)
pyarrow.table({'day': ['Mon', 'Tue'], 'mm': [1.5, None]})
"""
    table = Table(["day", "mm"], ["string", "double"], [["Mon", 1.5], ["Tue", None]], 2, 2)
    chart = Chart("plotly", "Rain", {"data": [], "layout": {"title": "Rain"}})
    streamed = shared_session.run(code, structured=True, on_output=lambda _: None)
    for result in (streamed, pool.run(code, structured=True)):
        assert (result.tables, result.charts) == ([table], [chart])
    plain = shared_session.run(code)
    assert (plain.tables, plain.charts, plain.to_text()) == ([], [], streamed.to_text())
    assert list(plain.outputs[-1]["data"]) == ["text/plain"]
    with pytest.raises(TypeError, match="structured must be True or False"):
        shared_session.run(code, structured="no")


async def test_structured_result_in_the_asyncio_api(async_pool):
    code = "import pyarrow; pyarrow.table({'n': [7]})"
    assert (await async_pool.run(code, structured=True)).tables[0].rows == [[7]]
    async with async_pool.lease() as session:
        assert (await session.run(code, structured=True)).tables[0].rows == [[7]]
