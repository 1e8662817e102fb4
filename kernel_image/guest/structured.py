"""For `structured=True`: what a cell displays also gets a form as data, in the same bundle."""

from __future__ import annotations

import contextlib
import datetime
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from IPython.core.formatters import BaseFormatter

from . import messages
from .frames import CHART_TYPE, TABLE_TYPE

MAX_ROWS, MAX_COLUMNS = 100, 200
MAX_TEXT = 1000  # bytes of one value
MAX_ITEMS = 20  # of a list or a mapping in one value
MAX_TABLE = 2**20

Data = dict[str, Any]


class _Formatter(BaseFormatter):
    extract: Callable[[Any], Data | None]

    def __call__(self, value: object) -> Data | None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the cell's own output must be the same
            try:
                return self.extract(value)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                print(f"No data for this {type(value).__name__}: {cause:.200}", file=sys.stderr)
                return None


def enabled(shell: Any, forms: object) -> contextlib.AbstractContextManager[None]:
    """`forms` is the request's: True for ours, or "e2b"."""
    if forms == "e2b":
        from . import e2b_formats

        return e2b_formats.enabled(shell)
    return formatting(shell, {TABLE_TYPE: _table, CHART_TYPE: chart})


@contextlib.contextmanager
def formatting(shell: Any, extractors: Mapping[str, Callable[[Any], Any]]) -> Iterator[None]:
    formatters = shell.display_formatter.formatters
    for mime, extract in extractors.items():
        formatters[mime] = formatter = _Formatter()
        formatter.extract = extract
    try:
        yield
    finally:
        for mime in extractors:
            formatters.pop(mime, None)


def is_instance(value: object, module: str, *names: str) -> bool:
    """Like isinstance, but it imports nothing."""
    library = sys.modules.get(module)
    return bool(library) and isinstance(value, tuple(getattr(library, name) for name in names))


def chart(value: Any) -> Data | None:
    if not is_instance(value, "matplotlib.figure", "Figure"):
        return None
    from .figures import data_of

    found: Data | None = to_json(data_of(value), most=None)
    return found


def _table(value: Any) -> Data | None:
    if is_instance(value, "pandas.io.formats.style", "Styler"):
        rows, columns = (
            [n for n in range(size) if n not in hidden]
            for size, hidden in zip(
                value.data.shape, map(set, (value.hidden_rows, value.hidden_columns)), strict=True
            )
        )
        value = value.data.iloc[rows, columns]
    elif is_instance(value, "pandas", "Series"):
        value = value.to_frame("" if value.name is None else value.name)
    elif is_instance(value, "polars", "Series"):
        value = value.to_frame()

    if is_instance(value, "pandas", "DataFrame"):
        found, index_count = _pandas_columns(value)
    elif is_instance(value, "polars", "DataFrame"):
        head, index_count = value.head(MAX_ROWS).get_columns()[:MAX_COLUMNS], 0
        found = [(series.name, series.dtype, series.to_list()) for series in head]
    elif is_instance(value, "pyarrow", "Table", "RecordBatch"):
        head, index_count = value.slice(0, MAX_ROWS).columns[:MAX_COLUMNS], 0
        named = zip(value.schema.names, head, strict=False)
        found = [(name, array.type, array.to_pylist()) for name, array in named]
    else:
        return None
    found = found[:MAX_COLUMNS]
    return {
        "columns": [_label(name) for name, _, _ in found],
        "types": [str(kind)[:100] for _, kind, _ in found],
        "rows": list(_rows([values for _, _, values in found])),
        "row_count": value.shape[0],
        "column_count": value.shape[1] + index_count,
    }


def _pandas_columns(frame: Any) -> tuple[list[tuple[Any, Any, list[Any]]], int]:
    """The index comes first, unless it only numbers the rows."""
    head = frame.iloc[:MAX_ROWS, :MAX_COLUMNS]
    levels = [head.index.get_level_values(n) for n in range(head.index.nlevels)]
    if len(levels) == 1 and levels[0].name is None and levels[0].dtype.kind in "iu":
        levels = []
    columns = [(level.name, level) for level in levels] + list(head.items())
    return [(name, values.dtype, values.tolist()) for name, values in columns], len(levels)


def _label(name: object) -> str:
    parts = name if isinstance(name, tuple) else (name,)
    return " / ".join(str(part) for part in parts if part is not None and str(part))[:200]


def _rows(columns: list[list[Any]]) -> Iterator[list[Any]]:
    room = MAX_TABLE
    for values in zip(*columns, strict=True):
        row = [to_json(value) for value in values]
        room -= len(messages.dump(row))
        if room < 0:
            return
        yield row


def to_json(value: Any, most: int | None = MAX_ITEMS, depth: int = 0) -> Any:
    """What is missing becomes null, and what JSON has no form for becomes text.

    With `most` as None, nothing is shortened.
    """
    if is_instance(value, "numpy", "datetime64", "timedelta64"):
        return None if value != value else str(value)
    if is_instance(value, "numpy", "generic", "ndarray"):
        value = (value[:most] if value.ndim else value).tolist()
    pandas = sys.modules.get("pandas")
    if value is None or (pandas and (value is pandas.NA or value is pandas.NaT)):
        return None
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, int) and value.bit_length() <= 64:
        return value
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, list | tuple) and depth < 8:
        return [to_json(item, most, depth + 1) for item in value[:most]]
    if isinstance(value, dict) and depth < 8:
        return {str(k): to_json(v, most, depth + 1) for k, v in list(value.items())[:most]}
    return str(value) if most is None else messages.clip(str(value), MAX_TEXT)
