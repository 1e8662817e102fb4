"""Cells that cost their sandbox. Each gets its true cause, and the conversation goes on."""

import pytest

from support.cells import PROCESSES, evaluate
from support.waiting import eventually

ENDLESS = {
    "c-call-with-the-gil": "sum(range(10**18))",
    "deaf-to-signals": """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
while True: pass
""",
    "stopped": "import os, signal; os.kill(os.getpid(), signal.SIGSTOP)",
    "await": "import asyncio; await asyncio.Event().wait()",
    "flood": "while True: print('y' * 10_000)",
    "fork-bomb": """
import os, time
while True:
    try: os.fork() or os.setsid()
    except OSError: time.sleep(0.1)
""",
}

GREEDY = {
    "one-allocation": "data = b'x' * 2**30",
    "small-objects": "table = {}\nwhile True: table[len(table)] = str(len(table)) * 50",
    "child-process": """
import subprocess, sys
subprocess.run([sys.executable, '-c', 'b"x" * 2**30'])
""",
    "pool-worker": """
import multiprocessing
def grow(_): return len(b'x' * 2**30)
multiprocessing.Pool(1).map(grow, [0])
""",
    "files-and-heap": """
with open('/tmp/ballast', 'wb') as f:
    for _ in range(60): f.write(bytes(2**20))
data = b'x' * 440 * 2**20
import time; time.sleep(30)
""",
}

FATAL = {
    "abort": ("import os; os.abort()", 134, "SIGABRT"),
    "whole-group": ("import os; os.killpg(0, 15)", 143, "SIGTERM"),
    "exit-0": ("import os; os._exit(0)", 1, "code 0"),
    "exit-137": ("import os; os._exit(137)", 137, "code 137"),
    "exec": ("import os; os.execvp('sleep', ['sleep', '600'])", 1, "os.exec"),
    "garbage-on-every-descriptor": (
        """
import os, stat, time
for fd in range(3, 30):
    try:
        if stat.S_ISSOCK(os.fstat(fd).st_mode): os.write(fd, b'\\xff' * 64)
    except OSError: pass
time.sleep(600)
""",
        1,
        "connection",
    ),
}

# Library pages that this sandbox reads first are charged to it, and near the limit Linux evicts
# and rereads them instead of killing anything.
COLD_LIBRARIES = """
import os, pathlib, sysconfig
for library in ('numpy', 'numpy.libs', 'pandas', 'scipy', 'scipy.libs', 'pyarrow'):
    for path in pathlib.Path(sysconfig.get_path('platlib'), library).rglob('*.so*'):
        with open(path, 'rb') as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
import numpy as np, pandas as pd, resource
resource.getrusage(resource.RUSAGE_SELF).ru_majflt
"""
SLOW_LEAK = """
kept = [b'x' * 300 * 2**20]
frame = pd.DataFrame({'k': np.arange(200) % 7, 'v': np.arange(200.0)})
while True:
    kept.append(b'x' * 400_000)
    frame.groupby('k').v.mean().to_csv()
"""


@pytest.fixture
def chat(shared_session):
    evaluate(shared_session, "earlier = 1")
    shared_session.files.write("notes.txt", "kept")
    return shared_session


def assert_lost_and_replaced(session, result):
    assert (result.state, result.workspace) == ("lost", "kept"), result.notice
    assert evaluate(session, "'earlier' in globals(), open('notes.txt').read()") == (False, "kept")
    assert len(evaluate(session, PROCESSES)) == 2


@pytest.mark.parametrize("code", ENDLESS.values(), ids=ENDLESS)
def test_endless_cell_is_a_timeout(chat, code):
    result = chat.run(code, timeout=0.5)
    assert (result.status, result.exit_code) == ("timeout", 124), result.notice
    assert "0.5 s" in result.notice
    assert result.seconds >= 0.5
    assert_lost_and_replaced(chat, result)


@pytest.mark.parametrize("code", GREEDY.values(), ids=GREEDY)
def test_greedy_cell_is_an_oom(chat, code):
    result = chat.run(code)
    assert (result.status, result.exit_code) == ("oom", 137), result.notice
    assert "went over the 512 MiB limit" in result.notice
    assert_lost_and_replaced(chat, result)


def test_slow_leak_with_a_cold_page_cache_is_an_oom_and_not_a_timeout(chat):
    assert evaluate(chat, COLD_LIBRARIES) > 0, "no library page was read from the disk"
    result = chat.run(SLOW_LEAK)
    assert result.status == "oom", result.notice
    assert_lost_and_replaced(chat, result)


@pytest.mark.parametrize(("code", "exit_code", "words"), FATAL.values(), ids=FATAL)
def test_fatal_cell_is_a_crash_with_its_last_words(chat, code, exit_code, words):
    result = chat.run("print('last words', end='')\n" + code)
    assert (result.status, result.exit_code) == ("crashed", exit_code), result.notice
    assert words in result.notice
    assert result.stdout == "last words"
    assert_lost_and_replaced(chat, result)


@pytest.mark.parametrize(
    ("deed", "words"), [("os.abort()", "SIGABRT"), ("b'x' * 2**30", "Out of memory")]
)
def test_death_between_cells_is_told_once_by_the_next_result(chat, deed, words):
    code = f"""
import os, threading, time
def later():
    while not os.path.exists('go'): time.sleep(0.01)
    os.remove('go')
    return {deed}
threading.Thread(target=later).start()
"""
    first = chat.sandbox_id
    evaluate(chat, code)
    chat.files.write("go", "")
    eventually(lambda: chat.sandbox_id != first)
    assert chat.variables() == []  # which must not swallow the news

    result = chat.run("open('notes.txt').read()")
    assert (result.status, result.value) == ("ok", "'kept'")
    assert (result.state, result.workspace) == ("lost", "kept")
    assert result.notice.startswith("Before this cell ran")
    assert words in result.notice
    assert chat.run("1").notice is None
