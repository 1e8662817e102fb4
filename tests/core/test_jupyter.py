"""The kernel behaves as a notebook's does."""

import nbformat
import pytest

from kernelpool import Pool
from support.cells import evaluate

IMPORTS = "import asyncio, sys; from IPython.display import *"


@pytest.fixture
def run(shared_session):
    """Every output of every cell here must be one that a notebook file may hold."""
    evaluate(shared_session, IMPORTS)

    def run(code):
        streamed = []
        result = shared_session.run(code, on_output=streamed.append)
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
        notebook.cells[0].outputs = nbformat.from_dict(result.outputs + streamed)
        nbformat.validate(notebook)
        return result

    return run


def shown(result):
    return [o.get("text") or o.get("ename") or o["data"]["text/plain"] for o in result.outputs]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("%time 6 * 7", "Wall time"),
        ("%%timeit -n1 -r1\n1", "per loop"),
        ("%%sh\necho from-sh", "from-sh"),
        ("word = 'spliced'\n!echo {word} $word", "spliced spliced"),
        ("def say(word):\n    !echo {word}\nsay('local')", "local"),
        ("lines = !echo a; echo b\nlines", "['a', 'b']"),
        ("%pwd", "/workspace"),
        ("%env COLOUR=teal\n!echo is $$COLOUR", "is teal"),
        ("zebra = 1\n%who", "zebra"),
        ("len?", "Return the number of items"),
        ("%%html\n<b>bo</b>ld", "bold"),
        ("def mine(): return 'source'\nimport inspect; inspect.getsource(mine)", "def mine()"),
        ("import logging; logging.warning('logged')", "logged"),
        ("import warnings; warnings.warn('warned')", "UserWarning: warned"),
        ("type(get_ipython().kernel).__mro__", "IPythonKernel"),
    ],
)
def test_magics_and_conveniences(run, code, words):
    result = run(code)
    assert result.ok, result.to_text()
    assert words in result.to_text()


def test_writefile_and_run(run):
    assert [file.path for file in run("%%writefile job.py\nmade = 5").files] == ["job.py"]
    assert run("%run job.py\nmade").value == "5"


def test_capture_takes_prints_shell_output_and_displays(run):
    assert run("%%capture taken\nprint('a')\n!echo b\ndisplay(1)").outputs == []
    assert run("taken.stdout.split(), len(taken.outputs)").value == "(['a', 'b'], 1)"


def test_last_value_history_and_the_semicolon(run, shared_session):
    count = run("6 * 7").outputs[0]["execution_count"]
    shared_session.variables()
    result = run(f"_, Out[{count}], In[{count}]")
    assert result.value == "(42, 42, '6 * 7')"
    assert result.outputs[0]["execution_count"] == count + 1
    assert run("6 * 7;").value is None


def test_outputs_keep_their_order(run):
    code = """
for n in range(50):
    print('out', n); display(n); print('err', n, file=sys.stderr); print('again', n); display(-n)
1 / 0
"""
    steps = [(f"out {n}\n", f"{n}", f"err {n}\n", f"again {n}\n", f"{-n}") for n in range(50)]
    assert shown(run(code)) == [text for step in steps for text in step] + ["ZeroDivisionError"]


def test_threads_print_and_display_side_by_side(run):
    code = """
from concurrent.futures import ThreadPoolExecutor
def work(n):
    sys.stdout.write(f'{n}\\n'); sys.stderr.write(f'{n}\\n'); display(HTML(str(n) * 20_000))
with ThreadPoolExecutor(8) as threads: list(threads.map(work, range(100)))
"""
    result = run(code)
    for printed in (result.stdout, result.stderr):
        assert sorted(map(int, printed.split())) == list(range(100))
    pages = {o["data"]["text/html"] for o in result.outputs if "data" in o}
    assert pages == {str(n) * 20_000 for n in range(100)}


def test_task_goes_on_between_cells(run):
    run("gate = asyncio.Event(); task = asyncio.ensure_future(gate.wait())")
    assert run("gate.set(); await task").value == "True"


def test_rich_display_has_every_form_and_its_metadata(run):
    code = """
class Rich:
    def __repr__(self): return 'plain'
    def _repr_html_(self): return '<i>x</i>', {'isolated': True}
    def _repr_json_(self): return {'a': [1]}
Rich()
"""
    (output,) = run(code).outputs
    forms = {"text/plain": "plain", "text/html": "<i>x</i>", "application/json": {"a": [1]}}
    assert (output["data"], output["metadata"]) == (forms, {"text/html": {"isolated": True}})


def test_svg_is_an_image(run):
    (image,) = run("""SVG('<svg xmlns="http://www.w3.org/2000/svg"/>')""").images
    assert (image.mime, image.data[:4]) == ("image/svg+xml", b"<svg")


def test_update_display_changes_the_output_in_its_place(run):
    code = "display('old', display_id='d'); print('after'); update_display('new', display_id='d')"
    assert shown(run(code)) == ["'new'", "after\n"]


@pytest.mark.parametrize(
    ("code", "left"),
    [
        ("print('a'); display(1); clear_output(); print('b')", ["b\n"]),
        ("print('a'); clear_output(wait=True)", ["a\n"]),
        ("print('a'); clear_output(wait=True); display(2)", ["2"]),
    ],
)
def test_clear_output(run, code, left):
    assert shown(run(code)) == left


def test_reset_magic_leaves_a_working_kernel(run, shared_session):
    run("%reset -f")
    assert shared_session.variables() == []
    assert run("exit(); 1").value is None


@pytest.fixture(scope="module")
def analyst(pool_options):
    """A session with the default preload."""
    with Pool(**pool_options | {"preload": None}) as pool, pool.lease() as session:
        yield session


def test_default_preload_is_imported_and_leaves_no_trace(analyst):
    assert analyst.variables() == []
    result = analyst.run("import sys; {'numpy', 'pandas', 'matplotlib.pyplot'} - set(sys.modules)")
    assert shown(result) == ["set()"]
    assert (result.outputs[0]["execution_count"], result.files) == (1, [])


def test_data_frame_has_a_table_and_a_summary(analyst):
    result = analyst.run("import pandas as pd; df = pd.DataFrame({'a': [1, 2], 'b': 3}); df")
    assert "<table" in result.outputs[0]["data"]["text/html"]
    assert "<table" not in result.to_text()
    summaries = {variable.name: variable.summary for variable in analyst.variables()}
    assert summaries["df"] == "2 rows x 2 columns: a, b"


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("plt.plot([1, 2])", 1),
        ("plt.plot([1, 2]); plt.show(); plt.bar(['a'], [1]); plt.show()", 2),
        ("%matplotlib inline\nplt.plot([1, 2]); plt.savefig('plot.png')", 1),
        ("plt.plot([1, 2]); plt.close()", 0),
        ("plt.plot([1, 2]); 1 / 0", 1),
        ("plt.title('销量 ひらがな Größe Привет −1');", 1),  # noqa: RUF001
    ],
)
def test_each_plot_appears_once_and_with_no_warning(analyst, code, count):
    result = analyst.run("import matplotlib.pyplot as plt\n" + code)
    assert [image.data[:4] for image in result.images] == [b"\x89PNG"] * count, result.to_text()
    assert result.stderr == ""
    assert analyst.run("1").images == []


def test_image_of_megabytes_arrives_whole(run):
    result = run("import os; data = b'\\x89PNG\\r\\n\\x1a\\n' + os.urandom(8_000_000); Image(data)")
    assert (len(result.images[0].data), result.truncated) == (8_000_008, False)
    assert len(result.to_text()) < 100


def test_plot_that_cannot_be_drawn_tells_the_model_why(analyst):
    result = analyst.run("import matplotlib.pyplot as plt; plt.title('$' + chr(92) + 'nope$');")
    assert "ValueError" in result.to_text()
