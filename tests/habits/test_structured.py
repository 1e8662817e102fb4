"""`structured=True`, with the real libraries. tests/contract has it in each API."""

import json

import pytest

from kernelpool import Limits, Table
from support.cells import evaluate

TABLE_TYPE = "application/vnd.kernelpool.table+json"


@pytest.fixture
def run(shared_session):
    imports = "import datetime, decimal, numpy as np, pandas as pd, matplotlib.pyplot as plt"
    evaluate(shared_session, imports)

    def run(code):
        result = shared_session.run(code, structured=True)
        assert (result.status, result.stderr) == ("ok", ""), result.to_text()
        json.dumps(result.to_dict(), allow_nan=False)
        return result

    return run


def test_awkward_values_become_json(run):
    code = """pd.DataFrame({
    'when': pd.to_datetime(['2024-03-01 12:00', None]).tz_localize('UTC'),
    'n': pd.array([2**62 + 1, None], dtype='Int64'),
    'x': np.array([np.nan, -np.inf], dtype='float32'),
    'kind': pd.Categorical(['a', None]),
    'other': [decimal.Decimal('1.10'), {'k': np.arange(2)}],
    7: [True, False],
})"""
    (table,) = run(code).tables
    assert table.columns == ["when", "n", "x", "kind", "other", "7"]
    assert table.types[1:] == ["Int64", "float32", "category", "object", "bool"]
    assert table.rows == [
        ["2024-03-01T12:00:00+00:00", 2**62 + 1, None, "a", "1.10", True],
        [None, None, "-inf", None, {"k": [0, 1]}, False],
    ]


@pytest.mark.parametrize(
    ("value", "columns", "rows"),
    [
        ("df[df.v > 1]", ["k", "v"], [["b", 2]]),
        ("df.groupby('k').v.sum()", ["k", "v"], [["a", 1], ["b", 2]]),
        ("df.groupby('k').agg({'v': ['min']}).head(1)", ["k", "v / min"], [["a", 1]]),
        ("df.describe().head(1)", ["", "v"], [["count", 2.0]]),
        ("df[['v', 'v']].head(1)", ["v", "v"], [[1, 1]]),
        ("df.head(0)", ["k", "v"], []),
        ("df.style.hide(['k'], axis=1)", ["v"], [[1], [2]]),
        ("import polars as pl; pl.DataFrame({'d': [datetime.date.min]})", ["d"], [["0001-01-01"]]),
    ],
)
def test_frames_of_each_shape(run, value, columns, rows):
    (table,) = run(f"df = pd.DataFrame({{'k': ['a', 'b'], 'v': [1, 2]}})\n{value}").tables
    assert (table.columns, table.rows, table.row_count) == (columns, rows, len(rows))


def test_large_frames_give_their_start_and_their_true_size(run):
    code = "display(pd.DataFrame(np.zeros((5000, 300)))); pd.DataFrame([['é' * 9000] * 30] * 200)"
    wide, wordy = run(code).tables
    assert (len(wide.rows), len(wide.columns)) == (100, 200)
    assert (wide.row_count, wide.column_count, wordy.row_count) == (5000, 300, 200)
    assert 2**19 < len(json.dumps(wordy.rows, ensure_ascii=False).encode()) < 1.01 * 2**20


@pytest.mark.parametrize(
    ("plot", "bars"),
    [
        ("plt.bar(['a', 'b'], [5, 5], label='g')", [("a", "g", 5), ("b", "g", 5)]),
        ("plt.barh(['a', 'b'], [1, 2], label='g')", [("a", "g", 1), ("b", "g", 2)]),
        ("plt.bar([2020, 2024], [1, 2], label='g')", [("2020", "g", 1), ("2024", "g", 2)]),
        ("plt.hist([0, 1, 4], bins=2)", [("1", "Group 0", 2), ("3", "Group 0", 1)]),
        (
            "pd.DataFrame({'p': [1], 'q': [2]}, index=['a']).plot.bar(stacked=True)",
            [("a", "p", 1), ("a", "q", 2)],
        ),
        (
            "import seaborn; seaborn.barplot(x=['a', 'b', 'b'], y=[1, 2, 3], hue=['p', 'p', 'q'])",
            [("a", "p", 1), ("b", "p", 2), ("b", "q", 3)],
        ),
    ],
)
def test_bars_have_their_own_labels_and_values(run, plot, bars):
    result = run(f"{plot}; plt.title('T'); plt.show()")
    (chart,) = result.charts
    assert (chart.kind, chart.title, chart.spec["type"]) == ("matplotlib", "T", "bar")
    assert [tuple(bar.values()) for bar in chart.spec["elements"]] == bars
    assert len(result.images) == 1


@pytest.mark.parametrize(
    ("plot", "series"),
    [
        (
            "pd.Series(7, pd.date_range('2024-01-01', periods=2, freq='MS')).plot(label='s')",
            {"s": [["2024-01-01T00:00:00", 7], ["2024-02-01T00:00:00", 7]]},
        ),
        (
            "plt.plot([datetime.date(2024, 5, 6)], [1], label='s'); plt.axhline(0)",
            {"s": [["2024-05-06T00:00:00+00:00", 1]]},
        ),
        (
            "pd.Series([1, 2, 4], list('abc')).plot(label='s')",
            {"s": [["a", 1], ["b", 2], ["c", 4]]},
        ),
        ("sns.lineplot(x=[1, 1, 2], y=[1, 3, 5], hue=['p'] * 3)", {"p": [[1, 2], [2, 5]]}),
        ("sns.scatterplot(x=[1, 2], y=[3, 4], hue=['p', 'q'])", {"p": [[1, 3]], "q": [[2, 4]]}),
        ("plt.boxplot([1, 2, 3, 9])", {}),
    ],
)
def test_series_have_their_names_dates_and_categories(run, plot, series):
    (chart,) = run(f"import seaborn as sns; {plot};").charts
    assert {each["label"]: each["points"] for each in chart.spec["elements"]} == series


def test_subplots_each_give_their_data_or_a_reason(run):
    code = """
figure, (a, b, c, d) = plt.subplots(1, 4); figure.suptitle('All')
a.plot(np.arange(3), [4, np.nan, 6], label='up'); b.scatter([1], [2]); c.pie([1, 3], labels='xy')
figure.colorbar(d.imshow([[1]]));
"""
    (chart,) = run(code).charts
    line, scatter, pie, heatmap = chart.spec["elements"]
    assert chart.title == "All"
    assert line["elements"] == [
        {"type": "line", "label": "up", "points": [[0, 4], [1, None], [2, 6]]}
    ]
    assert scatter["elements"][0]["points"] == [[1, 2]]
    assert [(part["label"], part["angle"]) for part in pie["elements"]] == [("x", 90), ("y", 270)]
    assert (heatmap["type"], bool(heatmap["reason"])) == ("unknown", True)


def test_figure_with_too_many_points_keeps_its_picture(run):
    result = run("plt.plot(np.arange(60_000));")
    assert "50,000 points" in result.charts[0].spec["reason"]
    assert len(result.images) == 1


def test_interactive_charts_give_their_specs(run):
    code = """
import altair as alt, plotly.graph_objects as go
go.Figure(go.Pie(values=[1, 2]), {'title': 'P'}).show()
alt.Chart(pd.DataFrame({'v': [9]}), title='A').mark_bar().encode(y='v')
"""
    plotly, vega = run(code).charts
    assert (plotly.kind, plotly.title, plotly.spec["data"][0]["values"]) == ("plotly", "P", [1, 2])
    assert (vega.kind, vega.title, *vega.spec["datasets"].values()) == (
        "vega-lite",
        "A",
        [{"v": 9}],
    )


SOUND = {"columns": ["a"], "types": ["t"], "rows": [[1]], "row_count": 1, "column_count": 1}


@pytest.mark.parametrize(
    "lie",
    [
        *({"columns": [1]}, {"types": []}, {"rows": [[1, 2]]}, {"rows": ["a"]}, {"rows": None}),
        *({"row_count": 0}, {"row_count": True}, {"row_count": 2**80}, {"column_count": "1"}),
    ],
    ids=str,
)
def test_table_of_a_false_shape_is_left_out(run, lie):
    code = f"for t in {[SOUND | lie, [], SOUND]}: display({{{TABLE_TYPE!r}: t}}, raw=True)"
    assert run(code).tables == [Table(**SOUND)]


def test_nothing_is_loaded_or_given_unless_it_is_asked_for(session):
    forged = f"display({{{TABLE_TYPE!r}: {SOUND}}}, raw=True)"
    assert session.run(forged).tables == []
    assert not evaluate(session, "import sys; '_kernelpool.structured' in sys.modules")
    assert session.run(forged, structured=True).tables
    assert evaluate(session, "'_kernelpool.structured' in sys.modules")


def test_data_past_the_cap_is_dropped_with_a_notice_and_the_item_stays(make_pool):
    pool = make_pool(warm=0, limits=Limits(memory="512m", rich_output=2000))
    result = pool.run("import pyarrow; pyarrow.table({'s': ['x' * 100] * 50})", structured=True)
    assert (result.tables, result.truncated) == ([], True)
    assert "pyarrow.Table" in result.value
    assert "of images and HTML" in result.notice
