"""All that a cell prints arrives, with that cell, as text."""

import json

import pytest

from support.cells import evaluate
from support.waiting import eventually


@pytest.fixture
def run(shared_session):
    evaluate(shared_session, "import ctypes, multiprocessing, os, subprocess, sys, threading, time")
    return shared_session.run


@pytest.mark.parametrize(
    "code",
    [
        "subprocess.run(['echo', 'hi'])",
        "subprocess.run(['echo', 'hi'], stdout=sys.stdout)",
        "subprocess.run([sys.executable, '-c', 'import os; print(\"hi\"); os._exit(0)'])",
        "!echo hi",
        "os.write(1, b'hi\\n')",
        "sys.stdout.buffer.write(b'hi\\n')",
        "sys.__stdout__.write('hi\\n')",
        "open('/dev/stdout', 'w', buffering=1).write('hi\\n')",
        "ctypes.CDLL(None).puts(b'hi')",
        "p = multiprocessing.Process(target=print, args=['hi']); p.start(); p.join()",
        "t = threading.Thread(target=print, args=['hi']); t.start(); t.join()",
    ],
)
def test_output_by_any_road_arrives_with_its_cell(run, code):
    result = run(code)
    assert (result.stdout, result.stderr) == ("hi\n", ""), result.to_text()
    assert run("print('next')").stdout == "next\n"


@pytest.mark.parametrize("fd", [1, 2])
def test_c_code_that_holds_the_gil_can_print_more_than_a_pipe_holds(run, fd):
    result = run(f"ctypes.PyDLL(None).write({fd}, b'z' * 700_000, 700_000);")
    assert (result.stdout + result.stderr, result.truncated) == ("z" * 700_000, False)


@pytest.mark.parametrize(
    ("code", "printed"),
    [
        ("os.write(1, b'a\\xffb')", "a\ufffdb"),
        ("os.write(1, b'a\\xe2\\x82')", "a\ufffd"),
        ("os.write(1, b'\\xe2\\x82'); time.sleep(0.1); os.write(1, b'\\xac')", "€"),
        ("print('a\\0b', end='')", "a\0b"),
        ("print('a\\udc80b', end='')", "a\\udc80b"),
        ("print('€😀' * 100_000, end='')", "€😀" * 100_000),
    ],
    ids=["latin-1", "unfinished", "split", "nul", "surrogate", "many-chunks"],
)
def test_any_bytes_become_text(run, code, printed):
    assert run(code).stdout == printed


@pytest.mark.parametrize(
    "code",
    [
        "display({'application/json': {'a': [float('-inf')], '\\ud83d': 1}}, raw=True)",
        "display({'application/json': {(1, 2): {3}, 4: b'x'}}, raw=True)",
        "display({'text/plain': 'x'}, metadata={'n': float('nan')}, raw=True)",
        "display({'image/png': 'not base64'}, raw=True)",
        "display({'text/html': 5, 'text/plain': None}, raw=True)",
        "x = []\nfor _ in range(300): x = [x]\ndisplay({'application/json': x}, raw=True)",
        "open(b'caf\\xe9', 'w').close()",
    ],
)
def test_odd_output_leaves_a_result_that_is_strict_json(run, code):
    result = run(code)
    assert result.state == "kept"
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False, ensure_ascii=False).encode())
    assert result.to_text().encode()


def test_what_a_thread_prints_between_cells_comes_with_the_next_result(run, shared_session):
    code = """
def later():
    while not os.path.exists('go'): time.sleep(0.01)
    print('late')
    os.remove('go')
threading.Thread(target=later).start()
"""
    assert run(code).stdout == ""
    shared_session.files.write("go", "")
    eventually(lambda: "go" not in [file.path for file in shared_session.files.list()])
    shared_session.variables()
    assert run("print('mine')").stdout == "late\nmine\n"


def test_flood_far_larger_than_memory_keeps_the_state(run):
    result = run("for _ in range(600): print('y' * 2**20)\nprint('last'); 'the value'")
    assert (result.status, result.truncated, result.value) == ("ok", True, "'the value'")
    assert result.stdout.endswith("last\n")


def test_streamed_text_adds_up_to_the_result_also_past_the_cap(run):
    seen = []
    result = run("for n in range(3000): print(n, 'y' * 1000)", on_output=seen.append)
    assert result.truncated
    assert "".join(output["text"] for output in seen) == result.stdout


def test_progress_loop_that_clears_its_output_keeps_its_sandbox(run):
    code = "from IPython.display import clear_output\n"
    result = run(code + "for n in range(21_000): clear_output(wait=True); print(n)")
    assert (result.status, result.to_text()) == ("ok", "20999")


@pytest.mark.parametrize(
    "step", ["handle.update(text)", "clear_output(wait=True); display(text)"], ids=["id", "clear"]
)
def test_display_that_is_redrawn_past_the_cap_ends_on_its_last_state(run, step):
    code = f"""
from IPython.display import clear_output
handle = display('', display_id=True)
for n in range(300): text = f'{{n}} ' + 'x' * 5000; {step}
"""
    assert run(code).outputs[-1]["data"]["text/plain"].startswith("'299 ")


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("print('\\x1b[31mred\\x1b[0m\\x1b]0;title\\x07')", "red"),
        ("for n in range(101): print(f'\\r{n}%', end='')", "100%"),
        ("print(1, end=''); 2", "1\n2"),
        ("from IPython.display import Markdown; Markdown('**bold**')", "**bold**"),
        ("open('out.csv', 'w').write('abc');", "[files written: out.csv (3 bytes)]"),
    ],
)
def test_text_for_the_model(run, code, text):
    assert run(code).to_text() == text


def test_text_for_the_model_has_an_error_that_did_not_fail_the_cell(run):
    run("class Shy:\n    def __repr__(self): raise ValueError('no repr')")
    assert "ValueError: no repr" in run("display(Shy())").to_text()


def test_text_for_the_model_names_an_error_whose_message_has_a_carriage_return(run):
    run("Failure = RuntimeError")
    assert "RuntimeError" in run("raise Failure('50%' + chr(13) + 'failed')").to_text()
