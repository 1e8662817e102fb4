"""Pays, while the sandbox is in the warm pool, what a conversation's first cells would pay."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import os
import sys
from collections.abc import Iterator
from typing import Any


def _exercise_pandas(shell: Any) -> None:
    pandas = sys.modules["pandas"]
    frame = pandas.read_csv(io.StringIO("k,v,w\na,1,0.5\nb,2,\na,3,1.5\n"))
    groups = frame.groupby("k")
    for value in (frame.head(), frame.describe(), groups.v.mean(), groups.agg({"v": "sum"})):
        shell.display_formatter.format(value)
    frame[frame.v > 1].sort_values("v").merge(frame, on="k").k.value_counts().to_csv()


def _exercise_pyplot(shell: Any) -> None:
    pyplot = sys.modules["matplotlib.pyplot"]
    figure, axes = pyplot.subplots()
    axes.plot([0, 1], label="a")
    axes.set(title="a", xlabel="a")
    axes.legend()
    shell.display_formatter.format(figure)
    pyplot.close(figure)
    if "pandas" in sys.modules:
        importlib.import_module("pandas.plotting._matplotlib")


_EXERCISES = {"pandas": _exercise_pandas, "matplotlib.pyplot": _exercise_pyplot}


@contextlib.contextmanager
def _hiding(folders: tuple[str, ...]) -> Iterator[None]:
    places = [(at, path) for at, path in enumerate(sys.path) if path in folders]
    sys.path[:] = [path for path in sys.path if path not in folders]
    try:
        yield
    finally:
        for at, path in places:
            sys.path.insert(at, path)


def prepare(
    shell: Any, preload: list[str], required: bool, inherited: bool = False
) -> dict[str, Any]:
    """In an `inherited` workspace, a cell's numpy.py would otherwise fail every replacement."""
    with _hiding(("", os.getcwd()) if inherited else ()):
        for name in preload:
            try:
                importlib.import_module(name)
            except ImportError:
                if required:
                    raise
        for name, exercise in _EXERCISES.items():
            if name in sys.modules:
                with contextlib.suppress(Exception):  # another version is only slower at first
                    exercise(shell)
    shell.display_formatter.format([1, "a"])
    shell.transform_cell("a")
    gc.enable()
    if preload:
        gc.collect()
    # Later collections skip the libraries' objects, which makes them short and rare.
    gc.freeze()
    return {}
