"""Whole conversations through the public Pool, under gVisor, userns-remap and a remote engine."""

from __future__ import annotations

import random
from collections.abc import Iterator

import pytest

from kernelpool import Limits, Pool, Session
from support.daemons import Daemon

LAYERS = {"gvisor": "runsc", "userns_remap": None, "tls": None}


@pytest.fixture(scope="module", params=LAYERS)
def layer(request: pytest.FixtureRequest) -> str:
    return request.param


@pytest.fixture(scope="module")
def layered_pool(layer: str, image: str) -> Iterator[Pool]:
    with Daemon(**{layer: True}) as daemon:
        daemon.load(image)
        with pytest.MonkeyPatch.context() as patch:
            daemon.use(patch)
            pool = Pool(warm=1, runtime=LAYERS[layer], preload=(), limits=Limits(memory="512m"))
        with pool:
            yield pool
        assert daemon.containers() == []


@pytest.fixture
def chat(layered_pool: Pool) -> Iterator[Session]:
    with layered_pool.lease() as session:
        assert session.run("x = 41; open('notes.txt', 'w').write('kept')").ok
        yield session


def assert_goes_on_with_its_files(chat: Session) -> None:
    result = chat.run("print('x' in globals(), open('notes.txt').read())")
    assert result.stdout == "False kept\n", result.to_text()


def test_snapshot_is_in_use_or_says_why_not(layered_pool: Pool, layer: str) -> None:
    expected = {"gvisor": "off: gVisor", "userns_remap": "on", "tls": "off: the sandboxes run on"}
    assert layered_pool.stats().snapshot.startswith(expected[layer])


def test_analysis_with_files_both_ways_and_a_plot(chat: Session) -> None:
    chat.files.write("in.csv", "group,n\na,1\na,2\nb,5\n")
    code = """
import pandas as pd
totals = pd.read_csv("in.csv").groupby("group").n.sum()
totals.to_csv("out.csv")
totals.plot.bar()
x + 1
"""
    result = chat.run(code, timeout=120)
    assert result.value == "42", result.to_text()
    assert result.images[0].data.startswith(b"\x89PNG")
    assert [file.path for file in result.files] == ["out.csv"]
    assert chat.files.read("out.csv") == b"group,n\na,3\nb,5\n"
    chat.files.write("blob", blob := random.Random(1).randbytes(5_000_000))
    same = chat.files.read("blob") == blob
    assert same


def test_child_processes_print_into_the_result(chat: Session) -> None:
    code = """
import multiprocessing, subprocess
with multiprocessing.get_context("fork").Pool(2) as workers:
    print(workers.map(abs, [-1, -2]), flush=True)
subprocess.run(["sh", "-c", "echo from a shell"]);
"""
    assert chat.run(code).stdout == "[1, 2]\nfrom a shell\n"


def test_timeout_keeps_the_output_and_the_files(chat: Session) -> None:
    result = chat.run("print('began')\nwhile True: pass", timeout=2)
    assert (result.status, result.stdout, result.workspace) == ("timeout", "began\n", "kept")
    assert_goes_on_with_its_files(chat)


def test_interrupt_keeps_the_variables(chat: Session) -> None:
    code = "import time; print('began', flush=True); time.sleep(600)"
    result = chat.run(code, on_output=lambda _: chat.interrupt())
    assert (result.status, result.state) == ("interrupted", "kept")
    assert chat.run("x").value == "41"


def test_crash_names_its_signal(chat: Session) -> None:
    result = chat.run("import ctypes; ctypes.string_at(0)")
    assert (result.status, result.exit_code, result.workspace) == ("crashed", 139, "kept")
    assert_goes_on_with_its_files(chat)


def test_oom_is_named_and_tells_the_truth_about_the_files(chat: Session, layer: str) -> None:
    result = chat.run("held = [b'x' * 2**24 for _ in range(200)]")
    assert (result.status, result.exit_code) == ("oom", 137), result.to_text()
    assert "512 MiB" in result.notice
    # The host's OOM killer sees gVisor as one process, so the supervisor goes with the kernel.
    kept = layer != "gvisor"
    assert result.workspace == ("kept" if kept else "lost")
    assert chat.run("import os; os.path.exists('notes.txt')").value == str(kept)
