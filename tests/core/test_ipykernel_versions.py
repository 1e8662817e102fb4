"""The fast path and the stock one, on the oldest and newest ipykernel, give the same outputs."""

import subprocess
import sys

import pytest

from kernelpool import Pool
from kernelpool.kernel import launch

# Each cell, and its outputs in short.
CELLS = [
    ("x = 6\nx * 7", [("execute_result", "42")]),
    ("_ + 1;", []),
    ("'a;b'", [("execute_result", "'a;b'")]),
    ("7 % 4, 1 != 2", [("execute_result", "(3, True)")]),
    (
        "import sys\nprint('a', flush=True); display(1); print('b', file=sys.stderr); 2",
        [("stdout", "a\n"), ("display_data", "1"), ("stderr", "b\n"), ("execute_result", "2")],
    ),
    ("%env WHO=me", [("stdout", "env: WHO=me\n")]),
    ("lines = !echo $WHO\nlist(lines)", [("execute_result", "['me']")]),
    ("%%capture caught\nprint('hushed')", []),
    ("caught.stdout", [("execute_result", "'hushed\\n'")]),
    ("import asyncio\nawait asyncio.sleep(0.01, 'awaited')", [("execute_result", "'awaited'")]),
    ("asyncio.run(asyncio.sleep(0, 'nested'))", [("execute_result", "'nested'")]),
    ("task = asyncio.ensure_future(asyncio.sleep(0, 'between cells'))", []),
    ("await task", [("execute_result", "'between cells'")]),
    (
        "import threading\nt = threading.Thread(target=print, args=['hi']); t.start(); t.join()",
        [("stdout", "hi\n")],
    ),
    ("import os; _ = os.system('echo child')", [("stdout", "child\n")]),
    ("h = display('old', display_id=True); h.update('new')", [("display_data", "'new'")]),
    (
        "class Rich:\n    def _repr_html_(self): return '<b>hi</b>'\nRich()",
        [("execute_result", "<b>hi</b>")],
    ),
    (
        "html = get_ipython().display_formatter.formatters['text/html']\n"
        "html.for_type(int, lambda n: f'<i>{n}</i>')\nTrue",
        [("execute_result", "<i>True</i>")],
    ),
    ("html.pop(int); 1 / 0", [("error", "ZeroDivisionError")]),
    ("exit(); print('not reached')", []),
]


def in_short(output):
    if output["output_type"] == "stream":
        return output["name"], output["text"]
    data = output.get("data", {})
    return output["output_type"], output.get("ename") or data.get("text/html") or data["text/plain"]


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ipykernel")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder]
    subprocess.run([*install, "ipykernel==6.29.0", "nest-asyncio"], check=True)
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    return folder


@pytest.mark.parametrize("known", [True, False], ids=["fast", "stock"])
@pytest.mark.parametrize("major", [6, 7])
def test_cells_behave_as_in_jupyter(major, known, oldest, pool_options, monkeypatch):
    sources = dict(launch.guest_sources())
    if major == 6:
        sources["_kernelpool"] += "\nimport sys; sys.path.insert(0, '/oldest')"
    if not known:
        sources["_kernelpool.worker"] += "\nDIRECT_VERSIONS = frozenset()"
    monkeypatch.setattr(launch, "guest_sources", lambda: sources)

    with Pool(**pool_options, mounts={oldest: "/oldest"}, checkpoints=True) as pool:
        session = pool.lease(tools={"twice": lambda n: 2 * n})
        outputs = [list(map(in_short, session.run(code).outputs)) for code, _ in CELLS]
        running = session.run(
            "import ipykernel\n"
            "ipykernel.version_info[0], '_kernelpool.direct_kernel' in sys.modules"
        )
        stopped = [
            session.run(f"print(flush=True)\n{wait}", on_output=lambda _: session.interrupt())
            for wait in ("threading.Event().wait()", "await asyncio.Event().wait()")
        ]
        late = session.run("print('last words', flush=True); threading.Event().wait()", timeout=1)
        after = session.run("tools.twice(x)")

    assert running.value == repr((major, known))
    assert outputs == [expected for _, expected in CELLS]
    assert [(result.status, result.state) for result in stopped] == [("interrupted", "kept")] * 2
    assert (late.state, late.stdout, after.value) == ("restored", "last words\n", "12")
