"""The data of a matplotlib figure, in the shapes that e2b-charts gives it.

e2b-charts reads pies and boxes. Bars, lines and points are read here, since it takes bars of equal
height for horizontal ones, mislabels histograms, gives pandas' dates as ordinals, and knows none of
seaborn's line and scatter plots.
"""

from __future__ import annotations

import importlib
import json
import math
from collections.abc import Iterator
from typing import Any

MAX_POINTS = 50_000

Data = dict[str, Any]


def data_of(figure: Any) -> Data | None:
    plots = [axes for axes in figure.axes if axes.has_data() and axes.get_label() != "<colorbar>"]
    too_many = sum(map(_count_points, plots)) > MAX_POINTS
    charts = [_chart(axes, too_many) for axes in plots]
    title = figure.get_suptitle() or None
    if len(charts) > 1:
        return {"type": "superchart", "title": title, "elements": charts}
    return charts[0] | {"title": charts[0]["title"] or title} if charts else None


def _count_points(axes: Any) -> int:
    lines = sum(len(line.get_xydata()) for line in axes.lines)
    return lines + sum(len(each.get_offsets()) for each in axes.collections) + len(axes.patches)


def _chart(axes: Any, too_many: bool) -> Data:
    titles = (axes.get_title(place) for place in ("center", "left", "right"))
    about = {
        "title": next(filter(None, titles), None),
        "x_label": axes.get_xlabel() or None,
        "y_label": axes.get_ylabel() or None,
    }
    reason = f"The figure has more than {MAX_POINTS:,} points."
    if not too_many:
        reason = "This kind of plot has no form as data."
        try:
            if data := _bars(axes) or _pie_or_boxes(axes) or _lines_and_points(axes):
                return data | about
        except Exception as error:  # the other subplots still give theirs
            reason = f"Its data could not be read: {type(error).__name__}: {error}"
    return {"type": "unknown", **about, "elements": [], "reason": reason}


def _kinds(artists: Any) -> set[str]:
    return {kind.__name__ for artist in artists for kind in type(artist).__mro__}


class _Axis:
    """Turns positions on an axis back into the dates or the categories that they stand for."""

    def __init__(self, axis: Any) -> None:
        self._formatter = axis.get_major_formatter()
        self._kind = type(self._formatter).__name__
        self.ticks = [float(at) for at in axis.get_ticklocs()]
        self.labels = [label.get_text() for label in axis.get_ticklabels()]
        self._names: dict[float, str] = {}
        is_placed = type(axis.get_major_locator()).__name__ in (
            "StrCategoryLocator",
            "FixedLocator",
        )
        if is_placed and self._kind in ("StrCategoryFormatter", "FixedFormatter", "FuncFormatter"):
            self._names = dict(zip(self.ticks, self.labels, strict=False))
        self.scale = "datetime" if "Date" in self._kind else axis.get_scale()

    def value(self, at: float) -> Any:
        if self.scale != "datetime" or not math.isfinite(at):
            return at
        if hasattr(self._formatter, "freq"):  # pandas plots a regular series by its periods
            period = importlib.import_module("pandas").Period
            return period(ordinal=round(at), freq=self._formatter.freq).start_time.isoformat()
        return importlib.import_module("matplotlib.dates").num2date(at).isoformat()

    def values(self, positions: list[float]) -> list[Any]:
        if self._names and all(self._names.get(at) for at in positions):
            self.scale = "categorical"
            return [self._names[at] for at in positions]
        return [self.value(at) for at in positions]

    def bar_label(self, middle: float) -> str:
        """Bars of a group stand beside their tick."""
        nearest = min(self._names, key=lambda at: abs(at - middle), default=math.inf)
        if abs(nearest - middle) <= 0.5:
            return self._names[nearest]
        value = self.value(middle)
        return value if isinstance(value, str) else f"{round(value, 12):.12g}"


class _Legend:
    """seaborn and hist() name a series only in the legend, by its colour."""

    def __init__(self, axes: Any) -> None:
        self._names: dict[object, str] = {}
        self._hex = importlib.import_module("matplotlib.colors").to_hex
        if legend := axes.get_legend():
            for handle, text in zip(legend.legend_handles, legend.get_texts(), strict=False):
                if kinds := _kinds([handle]) & {"Patch", "Line2D"}:
                    colour = self._hex(
                        handle.get_facecolor() if "Patch" in kinds else handle.get_color()
                    )
                    self._names[colour] = "" if colour in self._names else text.get_text()

    def name(self, artist: Any, colour: Any, default: str) -> str:
        label: str = artist.get_label() or "_"
        if not label.startswith("_"):
            return label
        return (
            self._names and colour is not None and self._names.get(self._hex(colour))
        ) or default


def _bars(axes: Any) -> Data | None:
    groups = [group for group in axes.containers if hasattr(group, "datavalues")]
    if not groups:
        return None
    horizontal = groups[0].orientation == "horizontal"
    axis, legend = _Axis(axes.yaxis if horizontal else axes.xaxis), _Legend(axes)
    elements = [
        {
            "label": axis.bar_label(bar.get_center()[int(horizontal)]),
            "group": legend.name(group, bar.get_facecolor(), f"Group {number}"),
            "value": value,
        }
        for number, group in enumerate(groups)
        for bar, value in zip(group, group.datavalues, strict=False)
    ]
    return {"type": "bar", "horizontal": horizontal, "elements": elements}


def _pie_or_boxes(axes: Any) -> Data | None:
    if not _kinds(axes.patches) & {"Wedge", "PathPatch"}:
        return None
    chart = importlib.import_module("e2b_charts.main").get_chart_from_ax(axes)
    data: Data = json.loads(chart.model_dump_json())
    return data if data["type"] in ("pie", "box_and_whisker") else None


def _lines_and_points(axes: Any) -> Data | None:
    series = list(_series(axes))
    # A box or a violin has upright lines, and its lines are no series.
    has_upright = any(
        kind == "line" and len(points) == 2 and points[0][0] == points[1][0]
        for kind, _, points in series
    )
    if not series or has_upright or axes.images or axes.name != "rectilinear":
        return None
    x, y = _Axis(axes.xaxis), _Axis(axes.yaxis)
    elements = []
    for kind, label, points in series:
        xs, ys = x.values([p[0] for p in points]), y.values([p[1] for p in points])
        elements.append({"type": kind, "label": label, "points": list(zip(xs, ys, strict=True))})
    data = {"type": series[0][0], "elements": elements}
    for name, axis in (("x", x), ("y", y)):
        data[f"{name}_scale"] = axis.scale
        data[f"{name}_ticks"] = [axis.value(at) for at in axis.ticks]
        data[f"{name}_tick_labels"] = axis.labels
    return data


def _series(axes: Any) -> Iterator[tuple[str, str, list[list[float]]]]:
    legend = _Legend(axes)
    for number, dots in enumerate(axes.collections):
        if "PathCollection" in _kinds([dots]):
            colours, groups = dots.get_facecolors(), dict[str, list[list[float]]]()
            for n, point in enumerate(dots.get_offsets().tolist()):
                colour = colours[n % len(colours)] if len(colours) else None
                if None not in point:  # which is masked
                    groups.setdefault(legend.name(dots, colour, f"Points {number}"), []).append(
                        point
                    )
            yield from (("scatter", label, points) for label, points in groups.items())
    for number, line in enumerate(axes.lines):
        # axhline() draws in other coordinates, and seaborn adds empty lines for its legend.
        if line.get_transform() is axes.transData and len(line.get_xydata()):
            kind = "scatter" if line.get_linestyle() == "None" else "line"
            label = legend.name(line, line.get_color(), f"Line {number}")
            yield kind, label, line.get_xydata().tolist()
