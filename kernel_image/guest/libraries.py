"""Makes libraries that expect a browser, a window or widgets show their output in the result,
and multiprocessing do without a main script.

Each is adapted as it is imported, so a kernel that never imports it pays nothing.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from typing import Any

from . import spawning

# These write megabytes of script, or a file for an <iframe>, or wait for a browser.
_PLOTLY_RENDERERS = (
    *("notebook", "notebook_connected", "kaggle", "azure", "colab", "cocalc", "databricks"),
    *("browser", "firefox", "chrome", "chromium", "iframe", "iframe_connected"),
)
_ALTAIR_RENDERERS = ("default", "html", "colab", "kaggle", "mimetype", "jupyterlab", "nteract")


def _adapt_plotly(module: Any) -> None:
    renderers = module.renderers
    for name in _PLOTLY_RENDERERS:
        renderers[name] = renderers["plotly_mimetype"]
    renderers.default = renderers.default or "plotly_mimetype"


def _adapt_altair(altair: Any) -> None:
    # altair 6 has a type of its own that ends in ".json", which nbformat refuses for an object.
    mime = f"application/vnd.vegalite.v{altair.VEGALITE_VERSION.split('.')[0]}+json"

    def render(spec: dict[str, Any], **options: Any) -> dict[str, Any]:
        return {mime: spec}

    for name in _ALTAIR_RENDERERS:
        altair.renderers.register(name, render)
    altair.renderers.enable("default")


def _adapt_pandas(pandas: Any) -> None:
    """`read_excel` warns unless it is told the engine, and does not try calamine by itself."""
    if not find_spec("python_calamine"):
        return
    readers = dict.fromkeys(("xlsx", "xls", "ods", "xlsb"), "calamine")
    for suffix, usual in (("xlsx", "openpyxl"), ("ods", "odf"), ("xlsb", "pyxlsb")):
        if find_spec(usual):
            readers[suffix] = usual
    with contextlib.suppress(ValueError):  # before 2.2 it knows no calamine
        for suffix, reader in readers.items():
            pandas.set_option(f"io.excel.{suffix}.reader", reader)


def _adapt_tqdm(notebook: Any) -> None:
    """With no ipywidgets, `tqdm.notebook` fails and `tqdm.auto` warns. Both get the text bar."""
    if notebook.IProgress is None:
        text = sys.modules["tqdm.std"]
        notebook.IProgress = text.tqdm
        notebook.tqdm = notebook.tqdm_notebook = text.tqdm
        notebook.trange = notebook.tnrange = text.trange


def _adapt_pyplot(pyplot: Any) -> None:
    """After `matplotlib.use("Agg")`, `show()` displays and closes a figure, as it does inline."""
    savefig, shown = pyplot.savefig, None

    def show(manager: Any) -> None:
        nonlocal shown
        if "inline" not in pyplot.get_backend():  # else the end of the cell displays it
            shown = manager.canvas.figure
            _display_figure(shown)
            pyplot.close(shown)

    @functools.wraps(savefig)
    def save(*args: Any, **kwargs: Any) -> Any:
        # With Agg, a savefig() after show() saves the plot, and not a new, blank figure.
        is_blank = not (pyplot.get_fignums() and pyplot.gcf().axes)
        was_closed = shown is not None and is_blank and "inline" not in pyplot.get_backend()
        return (shown.savefig if shown and was_closed else savefig)(*args, **kwargs)

    pyplot.FigureManagerBase.show, pyplot.savefig = show, save


def _display_figure(figure: Any) -> None:
    from IPython.core.getipython import get_ipython
    from IPython.core.pylabtools import select_figure_formats
    from IPython.display import display

    shell: Any = get_ipython()
    formatters = shell.display_formatter.formatters
    images = (formatters[mime] for mime in ("image/png", "image/jpeg", "image/svg+xml"))
    if not any(type(figure) in formatter for formatter in images):  # inline was never loaded
        select_figure_formats(shell, {"png"})
    display(figure)


_ADAPTERS: dict[str, Callable[[Any], None]] = {
    "plotly.io._renderers": _adapt_plotly,
    "altair": _adapt_altair,
    "pandas": _adapt_pandas,
    "multiprocessing.spawn": spawning.adapt,
    "tqdm.notebook": _adapt_tqdm,
    "matplotlib.pyplot": _adapt_pyplot,
}


def _adapt(name: str) -> None:
    with contextlib.suppress(AttributeError, LookupError):  # another version keeps its own ways
        _ADAPTERS[name](sys.modules[name])


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _ADAPTERS else None
        loader: Any = spec and spec.loader
        if getattr(loader, "name", None) != name:  # only a file's loader is this module's alone
            return None
        execute = loader.exec_module

        def execute_and_adapt(module: Any) -> None:
            execute(module)
            _adapt(name)

        loader.exec_module = execute_and_adapt
        return spec


def adapt() -> None:
    """Those that are imported already, and from now on the others."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
        for name in _ADAPTERS.keys() & sys.modules.keys():
            _adapt(name)
