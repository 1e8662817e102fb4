"""What the Makefile chooses on machines unlike this one, whose programs are scripts here."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

GOOD = f'exec "{sys.executable}" "$@"'
OLD = f'exec "{sys.executable}" -c "import sys; sys.version_info = (3, 9, 6); $2"'
NO_VENV = f'exec "{sys.executable}" -c "import sys; sys.modules[\'ensurepip\'] = None; $2"'
UV = 'case $2 in find) [ -e has ] && echo "$PWD/uv python";; install) : >has;; esac'


def run(folder, programs, *command):
    for name, script in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    env = {"PATH": str(folder)}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def find_python(folder, programs, given=""):
    return run(folder, programs, ROOT / "scripts/find-python", given)


@pytest.mark.parametrize(
    ("programs", "found"),
    [
        ({"python3": GOOD, "python3.12": GOOD}, "python3"),
        ({"python3": OLD, "python3.13": GOOD, "uv": UV}, "python3.13"),
        ({"python3": NO_VENV, "python3.11": GOOD}, "python3.11"),
        ({"python3": OLD, "uv": UV, "has": "", "uv python": GOOD}, "{}/uv python"),
    ],
)
def test_it_looks_beyond_python3(tmp_path, programs, found):
    done = find_python(tmp_path, programs)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{found.format(tmp_path)}\n", "")


def test_uv_installs_a_python_as_the_last_resort_and_that_is_said(tmp_path):
    done = find_python(tmp_path, {"python3": OLD, "uv": UV, "uv python": GOOD})
    assert (done.returncode, done.stdout) == (0, f"{tmp_path}/uv python\n")
    assert "uv python install" in done.stderr


@pytest.mark.parametrize(
    ("programs", "given", "words"),
    [
        ({"python3": OLD}, "", "no Python 3.10 or later on the PATH. Install one"),
        ({"python3": NO_VENV}, "", "sudo apt install python3-venv"),
        ({"python3": GOOD, "mine": OLD}, "mine", "mine is missing or older than 3.10"),
    ],
)
def test_it_otherwise_stops_with_one_line(tmp_path, programs, given, words):
    done = find_python(tmp_path, programs, given)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert words in done.stderr


@pytest.mark.parametrize(("system", "base"), [("Linux", "host"), ("Darwin", "")])
def test_make_test_asks_for_the_host_base_only_on_linux(tmp_path, system, base):
    programs = {
        "uname": f"echo {system}",
        "id": "echo 501",
        "python": "",
        "kernelpool": 'echo "[$KERNELPOOL_BASE]"',
    }
    make = (shutil.which("make"), "-s", "-f", ROOT / "Makefile", "-o", "test-tools")
    done = run(tmp_path, programs, *make, "test", "BIN=.", f"MAKE={make[0]} -f {make[3]}")
    assert (done.returncode, done.stdout) == (0, f"[{base}]\n"), done.stderr
