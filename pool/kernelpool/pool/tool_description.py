"""A pool's sandboxes, described for the model that will write code for them."""

from __future__ import annotations

import re
from typing import Any

from ..config import Settings
from ..limits import format_size
from ..text import listing

_NAME = re.compile(r"[\w.+!-]{1,60}")
_INFRASTRUCTURE = {
    *("certifi", "cloudpickle", "e2b-charts", "fastexcel", "filetype", "html5lib", "ipykernel"),
    *("jedi", "nbformat", "pip", "setuptools", "tzdata", "wheel"),
}
_FONT = re.compile(r"fontpkg|fonts?-|noto-|.*-fonts?$")
# Worth naming even when they are there only because another package needs them.
_WELL_KNOWN = {
    *("jinja2", "lxml", "matplotlib", "networkx", "numpy", "pandas", "pillow", "pyarrow", "pytz"),
    *("pyyaml", "requests", "scikit-learn", "scipy", "sympy", "tqdm", "xlsxwriter"),
}
_MOST_PACKAGES = 1000


def _packages(rows: object) -> list[str]:
    """A row is a name, a version, and "added" by the user, "needed" by a package, or neither."""
    return [
        f"{row[0]} {row[1]}"
        for row in (rows if isinstance(rows, list) else ())
        if isinstance(row, list) and len(row) == 3
        if all(isinstance(text, str) and _NAME.fullmatch(text) for text in row[:2])
        if row[2] == "added" or row[0] in _WELL_KNOWN or not (row[2] or row[0] in _INFRASTRUCTURE)
        if not _FONT.match(row[0])
    ]


def describe(settings: Settings, inventory: dict[str, Any], timeout: float | None = None) -> str:
    """`inventory` is a fresh kernel's answer to `packages`. `timeout` replaces the settings'."""
    limits, timeout = settings.limits, timeout or settings.timeout
    version = str(inventory.get("python"))
    python = f"Python {version}" if _NAME.fullmatch(version) else "Python"
    fate = "are restored as they were after the last finished cell"
    lines = [
        f"Runs code in a sandboxed {python} kernel, like a cell of a Jupyter notebook.",
        "Variables, imports and files last from one call to the next.",
        "The result has what was printed, the last expression's value, any error, and "
        "matplotlib's plots as images.",
        f"The working directory is /workspace, which holds {format_size(limits.workspace)}. "
        "Save results there: files elsewhere are not returned.",
        f"Limits: {timeout:g} s a call, {format_size(limits.memory)} of memory, "
        f"{limits.cpus:g} CPU.",
        "After a timeout, a crash or running out of memory, the files are kept and the variables "
        f"{fate if settings.checkpoints else 'may be lost'}; the result says so.",
        "input() does not work.",
    ]
    if hosts := listing(list(settings.allow_hosts), 20):
        lines.append(f"There is no network, but for HTTP and HTTPS to: {hosts}.")
    else:
        lines.append("There is no network, so nothing can be downloaded or installed.")
    if settings.mounts:
        lines.append(f"Read-only folders: {', '.join(map(str, settings.mounts.values()))}.")
    if packages := _packages(inventory.get("rows")):
        lines.append(f"Installed: {listing(packages, _MOST_PACKAGES)}.")
    return "\n".join(lines)
