"""Awkward cells that a kernel must live through. One kernel takes them all."""

import pytest

from support.cells import PROCESSES, evaluate
from support.waiting import eventually


@pytest.fixture
def run(shared_session):
    """Runs a cell, and checks afterwards that the same kernel still prints and remembers."""
    evaluate(shared_session, "import asyncio, io, os, signal, subprocess, sys, time; mark = 7")
    yield shared_session.run
    after = shared_session.run("print(mark)")
    assert (after.status, after.stdout, after.state) == ("ok", "7\n", "kept"), after.to_text()


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("1 +", "SyntaxError"),
        ("if 1:\nx", "IndentationError"),
        ("def again(): again()\nagain()", "RecursionError"),
        ("[0] * 2**58", "MemoryError"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("raise BaseException", "BaseException"),
        ("raise GeneratorExit", "GeneratorExit"),
        ("raise asyncio.CancelledError", "CancelledError"),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(30)", "KeyboardInterrupt"),
        ("class Shy:\n    def __repr__(self): raise ValueError\nShy()", "ValueError"),
        ("for n in range(5000): print(n, file=sys.stderr)\n1 / 0", "ZeroDivisionError"),
        ("raise ValueError('\\ud83d' + 'x' * 5_000_000)", "ValueError"),
        ("%no_such_magic", "UsageError"),
    ],
)
def test_error_is_named(run, code, name):
    result = run(code)
    assert (result.status, result.exit_code, result.error.name) == ("error", 1, name)
    assert name in result.to_text(500)


def test_unknown_magic_is_told_once(run):
    assert run("%nope").to_text() == "UsageError: Line magic function `%nope` not found."


@pytest.mark.parametrize(
    "code", ["a\0b", "class Odd(Exception):\n    def __str__(self): 1 / 0\nraise Odd", "'\ud83d' +"]
)
def test_cell_that_trips_the_shell_itself_is_still_an_error(run, code):
    result = run(code)
    assert result.status == "error"
    assert result.error.name in result.to_text()


@pytest.mark.parametrize("code", ["", " \n\t", "# nothing", "\ufeffpass", "if 1:\r\n    pass\r\n"])
def test_cell_with_nothing_to_say_is_ok(run, code):
    result = run(code)
    assert (result.status, result.outputs, result.to_text()) == ("ok", [], "(no output)")


@pytest.mark.parametrize(
    ("code", "exit_code"),
    [
        ("quit()", 0),
        ("exit(0)", 0),
        ("sys.exit()", 0),
        ("exit(2)", 2),
        ("raise SystemExit(5)", 5),
        ("sys.exit('bad usage')", 1),
        ("await asyncio.sleep(0); sys.exit(4)", 4),
        ("import argparse; argparse.ArgumentParser().parse_args(['--unknown'])", 2),
    ],
)
def test_exit_ends_only_the_cell(run, code, exit_code):
    result = run(code + "\nprint('not reached')")
    assert (result.exit_code, result.ok, result.stdout) == (exit_code, exit_code == 0, "")
    assert "To exit" not in result.stderr


@pytest.mark.parametrize(
    "code", ["input()", "import getpass; getpass.getpass()", "breakpoint()", "help()"]
)
def test_asking_for_input_fails_and_says_why(run, code):
    result = run(code)
    assert result.status == "error"
    assert "input()" in result.notice


@pytest.mark.parametrize("code", ["sys.stdin.read()", "os.read(0, 1)", "!cat", "os.system('cat')"])
def test_standard_input_is_empty(run, code):
    assert run(code).value in ("''", "b''", None, "0")


@pytest.mark.parametrize(
    "code",
    [
        "sys.stdout.close()",
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer, encoding='utf-8')",
        "sys.stdout.reconfigure(encoding='utf-8')",
        "with open('log', 'w') as sys.stdout: print(1)\nsys.stdout = sys.__stdout__",
        "for n in (2, 9, 15, 19): os.kill(1, n)",
        "import contextlib\nwith contextlib.suppress(OSError): os.kill(-1, 9)",
        "signal.signal(signal.SIGINT, signal.SIG_IGN)",
        "asyncio.get_running_loop().stop()",
        "for task in asyncio.all_tasks(): task.cancel()",
        "asyncio.get_running_loop().call_soon(lambda: time.sleep(0.2) or sys.exit())",
        "asyncio.get_running_loop().call_soon(sys.exit)",
        "get_ipython().ask_exit(); time.sleep(0.2)",
        "(child := os.fork()) and os.waitpid(child, 0)",
        "import threading; threading.Thread(target=sys.exit).start()",
        "open('json.py', 'w').write('1 / 0'); open('this.py', 'w').write('1 / 0'); import this",
    ],
)
def test_meddling_with_the_process_does_not_cost_the_kernel(run, code):
    result = run(code)
    assert result.ok, result.to_text()


def test_alarm_that_raises_between_cells_does_not_cost_the_kernel(run, shared_session):
    code = """
def too_slow(*_):
    open('rang', 'w').close()
    raise TimeoutError
signal.signal(signal.SIGALRM, too_slow)
signal.setitimer(signal.ITIMER_REAL, 0.3)
"""
    run(code)
    eventually(lambda: "rang" in [file.path for file in shared_session.files.list()])


def test_closed_file_left_as_stdout_does_not_hang_the_next_cells(run):
    run("sys.stdout = open('log', 'w'); sys.stdout.close()")
    assert run("sys.stdout = sys.__stdout__").ok


def test_orphans_do_not_use_up_the_process_limit(run, shared_session):
    before = len(evaluate(shared_session, PROCESSES))
    assert run("sum(os.system('(true &) &') for _ in range(100))").value == "0"
    eventually(lambda: len(evaluate(shared_session, PROCESSES)) <= before)


def test_background_process_goes_on_and_does_not_hold_up_its_cell(run):
    assert run("child = subprocess.Popen(['sleep', '600'])").ok
    assert run("alive = child.poll() is None; child.kill(); child.wait(); alive").value == "True"


@pytest.mark.parametrize(
    "workers",
    [
        "import multiprocessing as m; workers = m.Pool(2)",
        "import concurrent.futures as f; workers = f.ProcessPoolExecutor(2)",
        "import concurrent.futures as f; workers = f.ThreadPoolExecutor(2)",
    ],
)
def test_worker_pools_run_functions_of_a_cell(run, workers):
    code = f"def cube(n): return n**3\n{workers}\nwith workers: cubes = workers.map(cube, [2, 3])"
    assert run(code + "\nlist(cubes)").value == "[8, 27]"


@pytest.mark.parametrize(
    "code",
    [
        "await answer()",
        "asyncio.run(answer())",
        "asyncio.get_event_loop().run_until_complete(answer())",
        "asyncio.new_event_loop().run_until_complete(answer())",
        "(await asyncio.gather(answer(), asyncio.to_thread(int)))[0]",
        "await answer(); asyncio.run(answer())",
    ],
)
def test_every_way_to_run_a_coroutine(run, code):
    run("async def answer(): return await asyncio.sleep(0.001, 42)")
    result = run(code)
    assert result.value == "42", result.to_text()


@pytest.mark.parametrize("first", ["", "await asyncio.sleep(0)"])
def test_context_variables_last_across_cells(run, first):
    run(f"{first}\nimport contextvars; who = contextvars.ContextVar('who'); who.set('me')")
    assert run("who.get()").value == "'me'"
    assert run("await asyncio.sleep(0); who.get()").value == "'me'"


def test_module_is_importable_the_moment_that_it_is_written(run, shared_session):
    for n in range(20):
        shared_session.files.write(f"fresh_{n}.py", f"N = {n}")
        assert run(f"import fresh_{n}; fresh_{n}.N").value == str(n)
    assert not [file for file in shared_session.files.list() if "pycache" in file.path]


def test_changing_directory_does_not_move_the_workspace(run, shared_session):
    result = run("os.makedirs('deep', exist_ok=True); os.chdir('deep'); open('f', 'w').close()")
    assert [file.path for file in result.files] == ["deep/f"]
    assert shared_session.files.read("deep/f") == b""
    run("os.chdir('..')")


def test_variables_never_calls_the_users_own_methods(run, shared_session):
    code = """
class Trap(list):
    def __repr__(self): os.abort()
    def __len__(self): os.abort()
    def __getattr__(self, name): os.abort()
trap, huge, text = Trap(), 10**10_000, 'x' * 10**6
"""
    assert run(code).ok
    found = {variable.name: variable for variable in shared_session.variables()}
    assert [found[name].type for name in ("trap", "huge", "text")] == ["Trap", "int", "str"]
    assert max(len(variable.summary) for variable in found.values()) <= 120
