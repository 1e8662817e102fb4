"""kernelpool run NOTEBOOK"""

import codecs
import json
import signal
import subprocess

import nbformat
import pytest
from nbformat import v3
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from kernelpool.cli import main
from kernelpool.jupyter import ipynb

STALE = [new_output("stream", text="stale")]


def code(source, *tags):
    return new_code_cell(source, metadata={"tags": list(tags)}, outputs=STALE, execution_count=9)


def save(folder, *cells):
    nbformat.write(new_notebook(cells=list(cells)), folder / "a.ipynb")
    return (folder / "a.ipynb").read_bytes()


def executed(folder):
    notebook = nbformat.read(folder / "a.executed.ipynb", nbformat.NO_CONVERT)
    nbformat.validate(notebook)
    return notebook.cells


def test_a_notebook_runs_with_its_inputs_tags_and_displays(command, tmp_path):
    (tmp_path / "n.txt").write_text("21")
    original = save(
        tmp_path,
        new_markdown_cell("# Title"),
        code("n = int(open('n.txt').read()); shown = display('old', display_id=True)"),
        code("1 / 0", "raises-exception"),
        code("n = 0", "skip-execution"),
        code("shown.update('new'); open('out.txt', 'w').write('é'); print('é'); n * 2"),
        code("open('a.ipynb', 'w').write('not the notebook');"),
    )
    done = command("run", "a.ipynb", "--input", "n.txt", "--output", ".", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "[4/4] open(" in done.stderr
    summary = json.loads(done.stdout)
    assert summary["notebook"] == "a.executed.ipynb"
    assert [cell["status"] for cell in summary["cells"]] == ["ok", "error", "ok", "ok"]
    _, shown, raised, skipped, last, _ = executed(tmp_path)
    assert shown.outputs[0].data["text/plain"] == "'new'"
    assert raised.outputs[0].ename == "ZeroDivisionError"
    assert skipped.outputs == STALE
    assert (last.outputs[0].text, last.outputs[1].data["text/plain"]) == ("é\n", "42")
    assert last.execution_count == 3
    assert (tmp_path / "out.txt").read_text("utf-8") == "é"
    assert (tmp_path / "a.ipynb").read_bytes() == original


@pytest.mark.parametrize(
    ("cell", "exit_code", "name", "told"),
    [
        (code("print('so far'); 1 / 0"), 1, "ZeroDivisionError", "division by zero"),
        (
            code("print('so far')\nwhile True: pass", "raises-exception"),
            124,
            "Timeout",
            "3 s limit",
        ),
    ],
    ids=["error", "timeout"],
)
def test_a_failure_stops_the_run_and_is_in_the_result(
    command, tmp_path, cell, exit_code, name, told
):
    original = save(tmp_path, cell, code("print('never')"))
    done = command("run", "a.ipynb", "--timeout", 3, cwd=tmp_path)
    assert done.returncode == exit_code
    assert told in done.stderr and "Stopped at cell 1 of 2" in done.stderr
    failed, unreached = executed(tmp_path)
    assert (failed.outputs[0].text, failed.outputs[-1].ename) == ("so far\n", name)
    assert (unreached.outputs, unreached.execution_count) == ([], None)
    assert (tmp_path / "a.ipynb").read_bytes() == original


def test_ctrl_c_stops_the_run_and_keeps_what_there_is(programs, tmp_path):
    save(tmp_path, code("6 * 7"), code("import time; time.sleep(600)"), code("'never'"))
    line = [programs / "kernelpool", "run", "a.ipynb"]
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE) as run:
        seen = b""
        while b"[2/3]" not in seen:
            seen += (more := run.stderr.read1())
            assert more, seen
        run.send_signal(signal.SIGINT)
        seen += run.communicate()[1]
    assert run.returncode == 130 and b"timeout" not in seen
    first, _, unreached = executed(tmp_path)
    assert (first.outputs[0].data["text/plain"], unreached.outputs) == ("42", [])


def old(minor, **cell):
    cells = [{"cell_type": "code", "source": ["x = 'é'\n", "x"], **cell}] * 2
    return json.dumps({"nbformat": 4, "nbformat_minor": minor, "cells": cells}, indent=1)


def version_3():
    sheet = v3.new_worksheet(cells=[v3.new_code_cell(input="x = 'é'\nx") for _ in range(2)])
    return v3.writes_json(v3.new_notebook(name="a", worksheets=[sheet]))


@pytest.mark.parametrize(
    "text",
    [old(0), old(4), old(5), old(5, id="twice"), old(5, id="no spaces"), old(9), version_3()],
    ids=["4.0", "4.4", "no ids", "same ids", "bad ids", "newer minor", "3"],
)
def test_older_and_looser_notebooks_read_the_same(text):
    notebook = ipynb.parse(text, "a.ipynb")
    assert [cell.source for cell in notebook.cells] == ["x = 'é'\nx"] * 2
    assert len({cell.id for cell in notebook.cells}) == 2
    nbformat.validate(notebook)


@pytest.mark.parametrize("major", [4.0, "4"])
def test_a_notebook_that_another_tool_wrote_is_made_valid(major):
    loose = {"nbformat": major, "metadata": {"kernelspec": {"name": "python3"}}}
    notebook = ipynb.parse(json.dumps(json.loads(old(5)) | loose), "a.ipynb")
    nbformat.validate(notebook)
    assert notebook.cells[0].source == "x = 'é'\nx"


def test_a_notebook_saved_on_windows_runs(tmp_path):
    text = old(2, source="x = 'é' + \\\r\n    '!'\r\nx").replace("\n", "\r\n")
    (tmp_path / "a.IPYNB").write_bytes(codecs.BOM_UTF8 + text.encode())
    assert main(["run", str(tmp_path / "a.IPYNB")]) == 0
    assert executed(tmp_path)[1].outputs[0].data["text/plain"] == "'é!'"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (old(5)[:60], "line 6"),
        (old(5).replace("\n", "\n<<<<<<< HEAD\n", 1), "merge conflict"),
        ("[1]", "no cells"),
        ("[" * 100_000, "nested"),
        ('{"nbformat": 5, "cells": []}', "nbformat 5"),
        ('{"cells": [7]}', "not laid out"),
        ('{"nbformat": 3, "cells": []}', "not laid out"),
        (old(5, source=7), "cells/0"),
        (old(5, cell_type="cod"), "cells/0: its type, 'cod', is unknown"),
        ('{"cells": [], "metadata": {"kernelspec": {"language": "R"}}}', "notebook in R"),
    ],
    ids=lambda value: value[:16],
)
def test_a_corrupt_notebook_gets_one_line_and_nothing_is_written(tmp_path, capfd, text, cause):
    (tmp_path / "a.ipynb").write_text(text)
    assert main(["run", str(tmp_path / "a.ipynb")]) == 2
    [line] = capfd.readouterr().err.splitlines()
    assert "a.ipynb" in line and cause in line
    assert [path.name for path in tmp_path.iterdir()] == ["a.ipynb"]
