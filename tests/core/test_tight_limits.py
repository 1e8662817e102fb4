"""The tight settings that people copy: they work, and each limit explains itself."""

import pytest

from kernelpool import Limits, Pool
from support.cells import BLOW_UP, evaluate

TIGHT = Limits(memory="256m", cpus=0.5, pids=32, open_files=64, workspace="8m", tmp="4m")

FILL = "with open({!r}, 'wb') as f:\n    for _ in range({}): f.write(bytes(2**20))"
WOULD_BLOCK = "import socket; a, b = socket.socketpair(); a.recv(1, socket.MSG_DONTWAIT)"
SPAWN = """
import subprocess
children = []
try:
    for _ in range(32): children.append(subprocess.Popen(['sleep', '600']))
finally:
    for child in children: child.kill(); child.wait()
"""


@pytest.fixture(scope="module")
def tight(pool_options):
    with Pool(**pool_options | {"limits": TIGHT}) as pool, pool.lease() as session:
        yield session


def test_analysis_fits(tight):
    tight.files.write("t.csv", "k,v\na,1\na,3\n")
    assert evaluate(tight, "import pandas as pd; float(pd.read_csv('t.csv').v.mean())") == 2


def test_worker_pool_fits(tight):
    code = "import multiprocessing as m\nwith m.Pool(2) as p: found = p.map(abs, [-1, -2])\nfound"
    assert evaluate(tight, code) == [1, 2]


def test_cpu_time_is_capped(tight):
    code = """
import time
wall, cpu = time.monotonic(), time.process_time()
while time.process_time() - cpu < 0.5: pass
(time.process_time() - cpu) / (time.monotonic() - wall)
"""
    assert evaluate(tight, code) < 0.7


@pytest.mark.parametrize(
    ("code", "words"),
    [
        # With this flag the name is refused as a failed look-up is, and no resolver is asked.
        ("import socket; socket.getaddrinfo('x', 1, flags=socket.AI_NUMERICHOST)", "no network"),
        ("%pip install --no-index anything", "no network"),
        ("import not_a_package", "'not_a_package' is not installed"),
        ("import pandas; pandas.DataFrame().to_hdf('x', key='k')", "is not installed"),
        ("import os; os.makedirs('/mnt/results')", "read-only"),
        ("open('/home/sandbox/x', 'w')", "read-only"),
        ("!touch /x", "read-only"),
        (FILL.format("big", 9), "/workspace holds 8 MiB"),
        (FILL.format("/tmp/big", 5), "/tmp 4 MiB"),
        ("held = []\nfor _ in range(64): held.append(open('/dev/null'))", "64 files open"),
        (SPAWN, "allows 32"),
        ("import numpy; numpy.ones(2**50)", "256 MiB"),
    ],
)
def test_limit_explains_itself_and_keeps_the_state(tight, code, words):
    result = tight.run(code)
    evaluate(tight, "held = None\nimport os; assert os.system('rm -f big /tmp/big') == 0")
    assert result.state == "kept"
    assert words in (result.notice or ""), result.to_text()
    assert result.notice in result.to_text(300)


@pytest.mark.parametrize(
    "code", ["1 / 0", "open('absent')", "print('No space left on device')", WOULD_BLOCK]
)
def test_no_limit_is_blamed_for_an_ordinary_cell(tight, code):
    assert tight.run(code).notice is None


def test_oom_names_the_limit_and_keeps_the_files(tight):
    tight.files.write("kept", "1")
    result = tight.run(BLOW_UP)
    assert (result.status, result.workspace) == ("oom", "kept")
    assert "256 MiB" in result.notice
    assert evaluate(tight, "open('kept').read()") == "1"
