"""What E2B's clients expect a cell to display, beyond a notebook's: `data`, `json` and `chart`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import re
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from IPython.display import display

from . import structured
from .frames import CHART_TYPE, E2B_DATA_TYPE, E2B_JSON_TYPE
from .structured import Data, is_instance, to_json

MAX_VALUES = 100_000  # of a data frame
MAX_JSON = 2 * 2**20
_UNIT = re.compile(r" \(([^()]*)\)|\[([^][]*)\]")


@contextlib.contextmanager
def enabled(shell: Any) -> Iterator[None]:
    extractors = {E2B_DATA_TYPE: _columns, E2B_JSON_TYPE: _json, CHART_TYPE: _chart}
    with structured.formatting(shell, extractors), _showing_saved_images():
        yield


def _columns(value: Any) -> Any:
    """The whole frame or nothing: a client could not tell that rows are missing."""
    if not is_instance(value, "pandas", "DataFrame") or value.size > MAX_VALUES:
        return None
    return _bounded({str(name): to_json(column.tolist(), None) for name, column in value.items()})


def _json(value: Any) -> Any:
    return _bounded(value) if isinstance(value, list | dict) else None


def _bounded(value: Any) -> Any:
    """A copy that is plain JSON, if it has such a form and that is small enough."""
    pieces, room = [], MAX_JSON
    try:
        for piece in json.JSONEncoder(separators=(",", ":"), default=_numbers).iterencode(value):
            if (room := room - len(piece)) < 0:
                return None
            pieces.append(piece)
    except (TypeError, ValueError, RecursionError):
        return None
    return json.loads("".join(pieces))


def _numbers(value: Any) -> Any:
    if is_instance(value, "numpy", "generic", "ndarray") and value.size <= MAX_VALUES:
        return to_json(value, None)
    raise TypeError


def _chart(value: Any) -> Data | None:
    chart = structured.chart(value)
    for plot in chart["elements"] if chart and chart["type"] == "superchart" else [chart]:
        if plot:
            if plot.get("horizontal"):  # to E2B, x is always the axis of the bars' labels
                plot["x_label"], plot["y_label"] = plot["y_label"], plot["x_label"]
            for axis in "xy":
                found = _UNIT.search(plot[f"{axis}_label"] or "")
                plot[f"{axis}_unit"] = found and (found[1] or found[2])
    return chart


@contextlib.contextmanager
def _showing_saved_images() -> Iterator[None]:
    """An image that Pillow saves under a name is a result too."""
    if not find_spec("PIL"):
        yield
        return
    kind = importlib.import_module("PIL.Image").Image
    original = kind.save

    @functools.wraps(original)
    def save(image: Any, fp: Any, *args: Any, **options: Any) -> None:
        original(image, fp, *args, **options)
        if isinstance(fp, str):
            display(image)

    kind.save = save
    try:
        yield
    finally:
        kind.save = original
