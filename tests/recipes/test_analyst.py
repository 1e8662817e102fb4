"""The whole story, with its scripted model."""

import contextlib
import importlib
import sqlite3
from pathlib import Path

import nbformat
import pytest


@pytest.fixture
def analyst(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "agents")
    return importlib.import_module("analyst")


def test_agent_runs_out_of_memory_and_recovers(run_recipe, analyst, tmp_path):
    lines, _ = run_recipe("analyst.py")
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript(analyst.SHOP)
        best = "SELECT region, sum(total) FROM orders GROUP BY 1 ORDER BY 2 DESC"
        region, total = db.execute(best).fetchone()
    assert "scripted" in lines[0]
    assert lines[-3].startswith(f"The {region} earned most: {total:,.0f}. The orders did not fit")
    assert (tmp_path / "revenue.png").read_bytes().startswith(b"\x89PNG")

    notebook = nbformat.read(tmp_path / "analysis.ipynb", as_version=4)
    nbformat.validate(notebook)
    *_, failed, chunked, chart = notebook.cells
    assert failed.outputs[-1].ename == "OutOfMemory" and "256 MiB" in failed.outputs[-1].evalue
    assert chunked.outputs[0].text == "summed 500000 orders\n"
    assert "image/png" in chart.outputs[-1].data


@pytest.mark.parametrize(
    ("told", "expected"),
    [
        (["summed 70 orders"], "savefig"),
        (["Out of memory: ..."], "range(0, 70, 25000)"),
        (["Out of memory: ..."] * 2, "range(0, 70, 12500)"),
        (["summed 70 orders", "best: east, with 1,234"], "The east earned most: 1,234.'"),
        (["Timeout: ..."], "no step for this result"),
    ],
)
def test_scripted_model_branches_on_what_it_is_told(analyst, told, expected):
    items = [{"output": [{"text": text}]} for text in ["70 orders", *told]]
    assert expected in str(analyst.scripted_model(items))


@pytest.mark.parametrize("sql", ["DELETE FROM t", "ATTACH '{}' AS other", "VACUUM INTO '{}'"])
def test_query_tool_only_reads(analyst, tmp_path, sql):
    database, other = tmp_path / "shop.db", tmp_path / "other.db"
    with contextlib.closing(sqlite3.connect(database)) as db:
        db.executescript("CREATE TABLE t(n); INSERT INTO t VALUES (1)")
    with pytest.raises(sqlite3.DatabaseError, match="authoriz"):
        analyst.query(database, sql.format(other))
    assert analyst.query(database, "SELECT n FROM t") == [{"n": 1}]
    assert not other.exists()


def test_query_tool_cannot_fill_the_hosts_memory(analyst):
    with pytest.raises(MemoryError):
        analyst.query(":memory:", "SELECT length(randomblob(900000000))")
    many = " UNION ALL ".join(["SELECT hex(zeroblob(1000000))"] * 9)
    with pytest.raises(ValueError, match="16 MiB"):
        analyst.query(":memory:", many)
