"""Each script in examples/ runs as a user would run it."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def lines(request, tmp_path):
    """What the example printed that the test is named after."""
    script = EXAMPLES / f"{request.node.name.removeprefix('test_')}.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_no_example_lacks_a_test():
    assert [
        path.name for path in EXAMPLES.glob("*.py") if f"test_{path.stem}" not in globals()
    ] == []


def test_first_analysis(lines, tmp_path):
    assert ["north", "160"] in [line.split() for line in lines]
    assert (tmp_path / "totals.csv").read_text() == "region,total\nnorth,160\nsouth,110\nwest,95\n"
    assert (tmp_path / "totals.png").read_bytes().startswith(b"\x89PNG")


def test_chat_sessions(lines):
    assert lines == ["ada: ['tea', 'scones']", "ben: False", "open: ['ben']"]


def test_async_streaming(lines):
    for name in ("ada", "ben"):
        said = [line.removeprefix(f"{name}: ") for line in lines if line.startswith(name)]
        assert said == ["3", "2", "1", "'lift-off'"]


def test_failures(lines):
    assert [line for line in lines if line.startswith("[")] == [
        "[error: variables kept, files kept]",
        "[timeout: variables lost, files kept]",
        "[oom: variables lost, files kept]",
        "[ok: variables kept, files kept]",
    ]
    assert "The files are still here." in lines
