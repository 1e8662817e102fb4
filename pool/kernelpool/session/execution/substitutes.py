"""What to use in the place of a library, a program or a call that models know from elsewhere.

The advice holds for the default image only.
"""

from __future__ import annotations

import re

from ...text import one_line


def _each(advice: dict[str, str]) -> dict[str, str]:
    return {name: instead for names, instead in advice.items() for name in names.split()}


_MODULES = _each(
    {
        "fpdf weasyprint pdfkit xhtml2pdf docx2pdf": "reportlab",
        "fitz pymupdf pdf2image tabula camelot": "pdfplumber",
        "docx2txt mammoth textract": "python-docx (`import docx`)",
        "odf": ".xlsx, with openpyxl",
        "tables pytables h5py": "Parquet",
        "xgboost lightgbm catboost": "sklearn's HistGradientBoosting models",
        "torch tensorflow keras": "sklearn",
        "prophet pmdarima": "statsmodels.tsa",
        "cv2 skimage imageio": "PIL or scipy.ndimage",
        "nltk spacy textblob gensim": "re and sklearn.feature_extraction.text",
        "fuzzywuzzy thefuzz rapidfuzz Levenshtein": "difflib",
        "geopandas folium cartopy": "plotly.express, or a scatter plot of the coordinates",
        "graphviz pydot pygraphviz": "networkx.draw",
        "bokeh": "plotly",
        "ace_tools ace_tools_open caas_jupyter_tools": "display(df) to show a table",
        "tkinter _tkinter": "plt.show() with no matplotlib.use(): there is no screen",
    }
)
_PROGRAMS = _each(
    {
        "pdftotext pdftoppm pdfinfo": "pdfplumber",
        "libreoffice soffice pandoc pdflatex xelatex wkhtmltopdf": "reportlab or python-docx",
        "sqlite3": "Python's sqlite3",
        "jq": "Python's json",
        "ffmpeg": "Pillow, which writes GIFs",
    }
)
_NO_OPTIONAL = re.compile(r"Missing optional dependency|`Import \S+` failed")
_NO_PROGRAM = re.compile(r"\b(\w{1,20}): (?:command )?not found|file or directory: '(\w{1,20})'")

# By a part of the error's message, which names no way out, or one that needs a network.
_CALLS = {
    "requires the Kaleido package": "Save this chart with write_html(), or use matplotlib.",
    "requires the vl-convert-python package": "Save this chart as .html, or use matplotlib.",
    "unknown file extension: .mp4": "There is no ffmpeg here. Save the animation as .gif.",
    "fillna() got an unexpected keyword argument 'method'": "Use ffill() or bfill().",
    "unexpected keyword argument 'delim_whitespace'": r"Use sep=r'\s+'.",
    "unexpected keyword argument 'infer_datetime_format'": "Leave that argument out.",
    "'DataFrame' object has no attribute 'append'": "Use pd.concat().",
    "object has no attribute 'applymap'": "Use map().",
    "object has no attribute 'iteritems'": "Use items().",
    "'matplotlib.cm' has no attribute 'get_cmap'": "Use plt.get_cmap().",
}


def for_module(name: str, message: str, is_default_image: bool) -> str | None:
    """`name` and `message` are an error's."""
    if name != "ModuleNotFoundError" and not _NO_OPTIONAL.search(message):
        return None
    module = re.search("['`](?:Import )?([^'`]+)['`]", message)
    missing = f"The module {one_line(module[1], 80)!r}" if module else "That package"
    other = _MODULES.get(module[1]) if module and is_default_image else None
    return f"{missing} is not installed here. Use {other or 'one that is (see `%pip list`)'}."


def for_program(text: str) -> str | None:
    names = (by_shell or by_python for by_shell, by_python in _NO_PROGRAM.findall(text))
    name = next((name for name in names if name in _PROGRAMS), None)
    return name and f"The program {name!r} is not installed here. Use {_PROGRAMS[name]}."


def for_call(message: str) -> str | None:
    return next((advice for part, advice in _CALLS.items() if part in message), None)
