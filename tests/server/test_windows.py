"""A program on Windows is told to run a pool in WSL, and can use a service and its checkpoints."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.needs import need_program

ROOT = Path(__file__).parents[2]


def run_client(python, server, folder, env):
    folder.mkdir()
    done = subprocess.run(
        [*python, Path(__file__).with_name("windows_client.py")],
        cwd=folder,
        env=os.environ | env | {"KERNELPOOL_URL": server.url, "KERNELPOOL_TOKEN": server.token},
        input="",
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.stdout.endswith("done\n"), done.stdout + done.stderr


def test_python_without_what_windows_lacks(server, tmp_path):
    run_client([sys.executable], server, tmp_path / "work", {})


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_python_for_windows_under_wine(server, tmp_path):
    wine, conda, python = need_program("wine"), need_program("micromamba"), tmp_path / "python"
    # From 3.12 the platform module asks WMI, which crashes Wine 8.
    options = ["--platform=win-64", "--override-channels", "-c", "conda-forge"]
    subprocess.run([conda, "create", "-qy", "-p", python, *options, "python=3.11"], check=True)
    options = ["--platform=win_amd64", "--python-version=3.11", "--only-binary=:all:"]
    # Later Typers need pydantic, whose extension Wine 8 cannot load.
    pins = re.sub("(?m)^typer==.*", "typer==0.20.0", (ROOT / "constraints.txt").read_text())
    (tmp_path / "pins").write_text(pins)
    options += ["--no-compile", "-c", tmp_path / "pins", "--target", tmp_path / "site"]
    # pip evaluates markers for this system, so it would leave out colorama.
    needs = [ROOT, "httpx", "colorama"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *options, *needs], check=True)
    env = {
        "WINEPREFIX": str(tmp_path / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "mscoree,mshtml=",  # else it offers to download these
        "PYTHONPATH": f"Z:{tmp_path}/site",
    }
    run_client([wine, python / "python.exe"], server, tmp_path / "work", env)
