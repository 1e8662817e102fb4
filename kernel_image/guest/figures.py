"""The data of a matplotlib figure, in the shapes that e2b-charts gives it."""

from __future__ import annotations

import importlib
import json
from typing import Any

MAX_POINTS = 50_000

Data = dict[str, Any]


def data_of(figure: Any) -> Data | None:
    plots = [axes for axes in figure.axes if axes.has_data() and axes.get_label() != "<colorbar>"]
    too_many = sum(map(_points, plots)) > MAX_POINTS
    charts = [_chart(axes, too_many) for axes in plots]
    title = figure.get_suptitle() or None
    if len(charts) > 1:
        return {"type": "superchart", "title": title, "elements": charts}
    return charts[0] | {"title": charts[0]["title"] or title} if charts else None


def _points(axes: Any) -> int:
    lines = sum(len(line.get_xydata()) for line in axes.lines)
    return lines + sum(len(each.get_offsets()) for each in axes.collections) + len(axes.patches)


def _chart(axes: Any, too_many: bool) -> Data:
    titles = (axes.get_title(place) for place in ("center", "left", "right"))
    about = {
        "title": next(filter(None, titles), None),
        "x_label": axes.get_xlabel() or None,
        "y_label": axes.get_ylabel() or None,
    }
    unknown: Data = {"type": "unknown", **about, "elements": []}
    if too_many:
        return unknown | {"reason": f"The figure has more than {MAX_POINTS:,} points."}
    if bars := [group for group in axes.containers if hasattr(group, "datavalues")]:
        return _bar_chart(axes, bars) | about
    try:
        chart = importlib.import_module("e2b_charts.main").get_chart_from_ax(axes)
        # Through JSON, so that its enums and numpy's numbers become plain values.
        data: Data = json.loads(json.dumps(chart.model_dump(), default=float))
    except Exception as error:
        return unknown | {"reason": f"{type(error).__name__}: {error}"}
    if data["type"] == "unknown":
        return unknown | {"reason": "This kind of plot has no form as data."}
    return data | {"title": about["title"]}


def _bar_chart(axes: Any, groups: list[Any]) -> Data:
    """e2b-charts takes bars of equal height for horizontal ones, and pairs the bars with the ticks
    in order, which mislabels a histogram and any bars on a numeric axis."""
    horizontal = groups[0].orientation == "horizontal"
    axis = axes.yaxis if horizontal else axes.xaxis
    ticks = [tick.get_text() for tick in axis.get_ticklabels()]
    named = dict(zip(axis.get_ticklocs(), ticks, strict=False))
    kind = type(axis.get_major_formatter()).__name__
    is_categorical = kind in ("StrCategoryFormatter", "FixedFormatter", "FuncFormatter")
    is_categorical &= bool(named) and "Auto" not in type(axis.get_major_locator()).__name__
    legend = axes.get_legend()
    entries = [text.get_text() for text in legend.get_texts()] if legend else []
    colours = [_colour(handle) for handle in legend.legend_handles] if legend else []

    elements = []
    for number, group in enumerate(groups):
        name = group.get_label() or "_"
        for bar, value in zip(group, group.datavalues, strict=False):
            start, size = (bar.get_x(), bar.get_width())
            if horizontal:
                start, size = (bar.get_y(), bar.get_height())
            middle = start + size / 2
            if is_categorical:
                label = named[min(named, key=lambda at: abs(at - middle))]
            elif "Date" in kind:
                label = importlib.import_module("matplotlib.dates").num2date(middle).isoformat()
            else:
                label = f"{round(middle, 12):.12g}"
            # seaborn and hist() name a group only in the legend.
            in_legend = colours.count(_colour(bar)) == 1 and entries[colours.index(_colour(bar))]
            series = (in_legend or f"Group {number}") if name.startswith("_") else name
            elements.append({"label": label, "group": series, "value": value})
    return {"type": "bar", "horizontal": horizontal, "elements": elements}


def _colour(artist: Any) -> object:
    return str(artist.get_facecolor()) if hasattr(artist, "get_facecolor") else None
