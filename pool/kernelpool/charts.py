"""Finds the chart in a displayed item, and describes it. Its spec may have any shape."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from .kernel_image.guest.frames import CHART_TYPE
from .text import count, listing, one_line

_KINDS = {
    "plotly": re.compile(r"application/vnd\.plotly\.v\d+\+json"),
    "vega-lite": re.compile(r"application/vnd\.vegalite\.v\d+\+json"),
    "vega": re.compile(r"application/vnd\.vega\.v\d+\+json"),
    "matplotlib": re.compile(re.escape(CHART_TYPE)),
}
_MOST = 200  # traces or views that are looked at


@dataclass(frozen=True)
class Chart:
    """A chart that a cell displayed.

    Attributes:
        kind: `"plotly"`, `"vega-lite"`, `"vega"` or `"matplotlib"`.
        title: Its title, or `None`.
        spec: The chart as JSON, in the shape of its kind.
    """

    kind: str
    title: str | None
    spec: dict[str, Any] = field(repr=False)


def chart_of(bundle: dict[str, Any]) -> Chart | None:
    for mime, spec in bundle.items():
        for kind, pattern in _KINDS.items() if isinstance(spec, dict) else ():
            if pattern.fullmatch(mime):
                title = _title(_at(spec, "layout") if kind == "plotly" else spec)
                return Chart(kind, title or None, spec)
    return None


def describe(chart: Chart) -> str:
    """One line for a model, which cannot see the chart."""
    facts = _plotly_facts(chart.spec) if chart.kind == "plotly" else _vega_facts(chart.spec)
    title = f' "{chart.title}"' if chart.title else ""
    return f"[{one_line('; '.join([f'{chart.kind} chart{title}', *filter(None, facts)]), 600)}]"


def _at(value: object, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _words(*candidates: object) -> str:
    return next((one_line(text, 200) for text in candidates if isinstance(text, str)), "")


def _title(owner: object) -> str:
    title = _at(owner, "title")
    return _words(title, _at(title, "text"), *_items(title)[:1], *_items(_at(title, "text"))[:1])


def _distinct(names: list[str]) -> str:
    return listing(list(dict.fromkeys(filter(None, names))), 6)


def _plotly_facts(spec: dict[str, Any]) -> Iterator[str]:
    traces = _items(spec.get("data"))
    yield _distinct([_trace_type(trace) for trace in traces[:_MOST]])
    for axis in "xy":
        title = _title(_at(spec, "layout", f"{axis}axis"))
        yield title and f"{axis}: {title}"
    names = _distinct([_words(_at(trace, "name")) for trace in traces[:_MOST]])
    yield count(len(traces), "trace") + (names and f": {names}")
    if frames := _items(spec.get("frames")):
        yield count(len(frames), "frame")


def _trace_type(trace: object) -> str:
    kind = _words(_at(trace, "type")) or "scatter"
    return "line" if kind.startswith("scatter") and "lines" in _words(_at(trace, "mode")) else kind


def _views(spec: object) -> Iterator[object]:
    yield spec
    for key in ("layer", "hconcat", "vconcat", "concat"):
        for part in _items(_at(spec, key)):
            yield from _views(part)
    if part := _at(spec, "spec"):
        yield from _views(part)


def _vega_facts(spec: dict[str, Any]) -> Iterator[str]:
    views = list(islice(_views(spec), _MOST))
    yield _distinct([_words(_at(view, "mark"), _at(view, "mark", "type")) for view in views])
    for channel in ("x", "y", "theta", "color"):
        fields = _distinct([_field(_at(view, "encoding", channel)) for view in views])
        yield fields and f"{channel}: {fields}"
    if isinstance(datasets := spec.get("datasets"), dict):
        yield count(sum(len(_items(rows)) for rows in datasets.values()), "row")


def _field(encoding: object) -> str:
    name, aggregate = _words(_at(encoding, "field")), _words(_at(encoding, "aggregate"))
    return f"{aggregate}({name})" if aggregate else name
