"""What a model reads after the cells that models write, with the real libraries."""

import nbformat
import pytest

from kernelpool import Pool
from support.cells import evaluate

OPTIONS = """
import numpy, pandas, matplotlib.pyplot as plt
plt.close(plt.figure())
{
    **{name: repr(pandas.get_option(name)) for name in pandas._config.config._registered_options},
    **{name: repr(value) for name, value in plt.rcParams.items()},
    **{name: repr(value) for name, value in numpy.get_printoptions().items()},
    'errors': numpy.geterr(),
}
"""


@pytest.fixture(scope="module")
def preloaded(pool_options):
    with Pool(**pool_options | {"preload": None, "warm": 0}) as pool:
        yield pool.lease()


@pytest.fixture
def run(shared_session):
    def run(code):
        result = shared_session.run(code)
        assert result.ok, result.to_text()
        return result

    return run


def test_preloaded_libraries_have_the_options_of_ones_that_a_cell_imports(preloaded, session):
    imported = evaluate(session, OPTIONS)
    assert imported["display.max_columns"] == "20"
    assert evaluate(preloaded, OPTIONS) == imported


def test_pandas_that_a_checkpoint_imports_has_them_too(pool, session):
    evaluate(session, "import pandas")
    with session.fork() as fork:
        assert evaluate(fork, "pandas.get_option('display.max_columns')") == 20


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
def test_nested_bars_leave_the_results_and_little_else(run, module):
    code = f"""
from {module} import tqdm
for fold in tqdm(range(30), mininterval=0):
    for batch in tqdm(range(20), mininterval=0, leave=fold % 2): pass
    print(f'fold{{fold}}', end=';')
"""
    text = run(code).to_text()
    assert "".join(f"fold{n};" for n in range(30)) in text
    assert "30/30" in text
    assert len(text) < 600


def test_print_and_log_line_for_each_row_lose_nothing_nor_a_display_after_them(run):
    code = """
import logging, sys
log = logging.Logger('rows'); log.addHandler(logging.StreamHandler(sys.stderr))
for row in range(7000): print('row', row); log.error('saw %d', row)
display('table'); print('end')
"""
    result = run(code)
    assert (result.truncated, result.notice) == (False, None)
    assert result.stdout == "".join(f"row {n}\n" for n in range(7000)) + "end\n"
    assert result.stderr == "".join(f"saw {n}\n" for n in range(7000))
    assert result.to_text().startswith("row 0\nsaw 0\nrow 1\n")
    assert result.to_text().endswith("row 6999\nsaw 6999\n'table'\nend")


@pytest.mark.parametrize(
    ("code", "cap"),
    [
        ("for n in range(10_001): display({'text/plain': ''}, raw=True)", "10,000 displayed items"),
        ("for n in range(3): display('x' * 500_000)", "1 MiB of text"),
        ("display({'text/html': 'x' * 2**24}, raw=True)", "16 MiB of images and HTML"),
        ("display({'application/json': [0] * 1_300_000}, raw=True)", "1,214,112 values in JSON"),
    ],
)
def test_notice_names_the_cap_that_was_reached_and_no_other(run, code, cap):
    assert f"did not fit the limits of {cap} for one cell." in run(code).notice


def test_styler_reads_as_a_table(run):
    code = "import pandas as pd\n"
    code += "pd.DataFrame({'share': [0.25]}, index=['tea']).style.format('{:.0%}').bar()"
    assert run(code).to_text() == "| share\ntea | 25%"


@pytest.mark.parametrize(
    "show",
    [
        "figure",
        "figure.show(renderer='browser')",
        "import plotly.offline as po; po.init_notebook_mode(); po.iplot(figure)",
        "import plotly.io as pio; pio.renderers.default = 'iframe'; figure.show()",
    ],
)
def test_plotly_chart_is_its_spec_and_one_line(run, show):
    code = "import plotly.graph_objects as go\n"
    code += "figure = go.Figure(go.Bar(y=[3, 1], name='mm'), dict(title='Rain', xaxis_title='day'))"
    result = run(f"{code}\n{show}")
    assert result.to_text() == '[plotly chart "Rain"; bar; x: day; 1 trace: mm]'
    (output,) = result.outputs
    assert list(output["data"]) == ["application/vnd.plotly.v1+json"]


def test_altair_chart_is_its_spec_and_one_line(run, shared_session):
    code = """
import altair as alt, pandas as pd
base = alt.Chart(pd.DataFrame({'day': [1, 2], 'mm': [3, 1]})).encode(x='day', y='sum(mm)')
(base.mark_line() + base.mark_point()).properties(title='Rain')
"""
    result = run(code)
    assert result.to_text() == '[vega-lite chart "Rain"; line, point; x: day; y: sum(mm); 2 rows]'
    assert "text/html" not in result.outputs[0]["data"]
    nbformat.validate(shared_session.notebook())


def test_animation_is_a_note(run):
    code = """
import matplotlib.pyplot as plt
from matplotlib.animation import FuncAnimation
from IPython.display import HTML
figure = plt.figure(figsize=(1, 1)); plt.close()
HTML(FuncAnimation(figure, lambda n: (), frames=2).to_jshtml())
"""
    assert run(code).to_text() == "[animation]"


def test_warnings_in_a_loop_and_for_missing_glyphs_are_folded(run):
    code = """
import warnings, matplotlib.pyplot as plt
for n in range(50):
    with warnings.catch_warnings(): warnings.warn('did not converge')
plt.title(''.join(map(chr, range(0x13000, 0x13020))), family='No Such Font'); plt.show()
"""
    result = run(code)
    text = result.to_text()
    assert result.stderr.count("UserWarning: did not converge") == 50
    assert (text.count("UserWarning: did not converge"), text.count("Glyph")) == (1, 1)
    assert "[and 49 more like this]" in text
    assert len(text) < 900


@pytest.mark.parametrize("kernel", ["session", "preloaded"])
def test_show_after_agg_gives_each_plot_once_and_savefig_still_saves_it(request, kernel):
    session = request.getfixturevalue(kernel)
    code = """
import matplotlib; matplotlib.use('agg')
import matplotlib.pyplot as plt, numpy as np
for n in range(2): plt.plot([0, n]); plt.show()
plt.savefig('after.png')
figure, axes = plt.subplots(); axes.bar([0], [1]); figure.show()
plt.plot([5]); plt.savefig('unshown.png'); plt.close()
float(np.ptp(plt.imread('after.png')))
"""
    result = session.run(code)
    assert (len(result.images), result.value, result.stderr) == (3, "1.0", "")
    inline = session.run("%matplotlib inline\nplt.plot([1]); plt.gcf().show()")
    assert len(inline.images) == 1


def test_fenced_code_runs_with_its_magics_and_its_value(run):
    assert (
        run(
            "Here it is:\n\n```python\n!echo hi\nawait __import__('asyncio').sleep(0, 5)\n```"
        ).to_text()
        == "hi\n5"
    )


def test_chained_assignment_in_a_loop_is_reported_once(run):
    text = run("""
import warnings, pandas as pd
wide = pd.DataFrame({n: [1.0, None] for n in range(9)})
with warnings.catch_warnings():
    warnings.simplefilter("always")
    for name in wide:
        wide[name].fillna(0, inplace=True)
""").to_text()
    assert text.count("ChainedAssignmentError") == 1
    assert "[and 8 more like this]" in text


def test_frames_inside_libraries_are_folded_and_the_cells_own_stay(shared_session):
    result = shared_session.run("""
import pandas as pd
pd.DataFrame({"a": [1], "b": [2]}).groupby("a").apply(lambda rows: rows["z"]).pipe(print)
""")
    assert "frames in libraries]" in result.to_text()
    assert "frames in libraries]" not in result.error.traceback
    assert result.to_text().count("Cell In[") == result.error.traceback.count("Cell In[") == 2
    assert result.to_text().endswith("KeyError: 'z'")
