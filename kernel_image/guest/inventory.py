"""What is installed, for the pool's description of its sandboxes."""

from __future__ import annotations

import re
import sys
from importlib.metadata import distributions
from typing import Any

from . import languages


def _canonical(text: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", text)[0]).lower()


def packages(shell: Any) -> dict[str, Any]:
    """Python's version, the languages, and each package with its version and why it is there."""
    installed = [(_canonical(found.name), found) for found in distributions() if found.name]
    requirements = (line for _, found in installed for line in found.requires or ())
    needed = {_canonical(line) for line in requirements if "extra" not in line}
    rows = []
    for name, found in installed:
        # Installers leave this file in what the user named.
        is_added = found.read_text("REQUESTED") is not None
        rows.append([name, found.version, "added" if is_added else "needed" * (name in needed)])
    return {"python": sys.version.split()[0], "rows": sorted(rows), "languages": languages.names()}
