"""The names that cells have bound."""

from __future__ import annotations

import reprlib
import types
from collections.abc import Iterator
from itertools import islice
from typing import Any

MAX_VARIABLES = 1000

_SCALARS = (bool, int, float, complex, str, bytes, type(None), range)
_CONTAINERS = (list, tuple, set, frozenset, dict, bytearray)
_VALUE_MODULES = ("datetime", "decimal", "fractions", "pathlib", "uuid", "numpy")


def user_names(shell: Any) -> Iterator[tuple[str, object]]:
    """The names that cells have bound, without IPython's own."""
    hidden, missing = shell.user_ns_hidden, object()
    for name, value in list(shell.user_ns.items()):
        if isinstance(name, str) and hidden.get(name, missing) is not value:
            yield name, value


def _summary(value: Any) -> str:
    """Never the user's own __repr__ or __len__: they can be slow, or have effects."""
    kind = type(value)
    library = str(kind.__module__).partition(".")[0]
    if kind in _SCALARS:
        short = reprlib.Repr()
        short.maxstring = short.maxother = 80
        return short.repr(value[:200] if kind is bytes else value)
    if kind in _CONTAINERS or library == "collections":
        return f"{len(value):,} item{'' if len(value) == 1 else 's'}"
    if issubclass(kind, types.ModuleType):
        return str(value.__name__)
    if kind is types.FunctionType:
        code = value.__code__
        return f"{value.__name__}({', '.join(code.co_varnames[: code.co_argcount])})"
    if library in ("pandas", "polars", "numpy", "pyarrow") and getattr(value, "shape", None):
        if kind.__name__ == "DataFrame":
            columns = ", ".join(map(str, value.columns[:20]))
            return f"{value.shape[0]:,} rows x {value.shape[1]:,} columns: {columns}"
        return f"shape {value.shape} {getattr(value, 'dtype', '')}".strip()
    return str(value) if library in _VALUE_MODULES else ""


def variables(shell: Any) -> dict[str, Any]:
    rows = []
    public = (pair for pair in user_names(shell) if not pair[0].startswith("_"))
    for name, value in islice(public, MAX_VARIABLES):
        try:
            summary = _summary(value)
        except Exception:
            summary = ""
        rows.append([name[:100], type(value).__name__[:100], summary[:120]])
    return {"rows": rows}
