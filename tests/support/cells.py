"""Cells that many tests need, and the reading of their results."""

import ast
import threading
from concurrent.futures import Future

LOOP = "print('started')\nwhile True: pass"
SLEEP = "import time; print('started'); time.sleep(600)"
STUBBORN = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)\n" + SLEEP
BLOW_UP = "rows = []\nwhile True: rows.append(b'x' * 10_000_000)"
SEGFAULT = "import ctypes; ctypes.string_at(0)"

#: Prints, and then waits until the host has written the file "go".
GATED = """
import os, time
print('started')
while not os.path.exists('go'): time.sleep(0.01)
os.remove('go')
"""

#: The command line of each process in the sandbox.
PROCESSES = """
import contextlib, glob
_found = []
for _path in glob.glob('/proc/[0-9]*/cmdline'):
    with contextlib.suppress(OSError), open(_path) as _file: _found.append(_file.read())
_found
"""


def value_of(result):
    """The last expression of a cell that must have succeeded, as a Python value."""
    assert result.ok, result.to_text()
    return None if result.value is None else ast.literal_eval(result.value)


def evaluate(session, code):
    return value_of(session.run(code))


def in_thread(function, *arguments, **options):
    future = Future()

    def work():
        try:
            future.set_result(function(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def running(session, code=SLEEP, **options):
    """Start a cell on another thread, and return its future once it has printed."""
    printed = threading.Event()
    future = in_thread(session.run, code, on_output=lambda _: printed.set(), **options)
    assert printed.wait(60), future
    return future


def detached(seconds):
    """A shell command that leaves `sleep` behind, with no parent and in a session of its own."""
    code = f"import os; os.fork() and exit(); os.setsid(); os.execlp('sleep', 'sleep', '{seconds}')"
    return f'python -c "{code}"'
