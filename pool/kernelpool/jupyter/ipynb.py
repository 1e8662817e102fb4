"""Reads notebooks as people save them, and writes one whole or not at all."""

from __future__ import annotations

import json
import logging
import os
import re
import uuid
from pathlib import Path
from typing import Any

import nbformat
from nbformat import NotebookNode, v4
from nbformat.validator import iter_validate

from ..text import encodable, one_line

_ADVICE = "Open it in Jupyter and save it again."
_KINDS = ("code", "markdown", "raw")


def parse(text: str, name: str) -> NotebookNode:
    """A valid notebook in the current format, or a ValueError of one line."""
    if not text.strip():
        raise ValueError(f"{name} is empty.")
    try:
        raw = json.loads(text)
    except json.JSONDecodeError as error:
        advice = "It may be cut short, or be another kind of file."
        if re.search(r"^<{7} ", text, re.M):
            advice = "Resolve the merge conflict in it."
        message = f"{name}, line {error.lineno}, is not a notebook's JSON. {advice}"
        raise ValueError(message) from None
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply to be a notebook.") from None
    if not isinstance(raw, dict) or not {"cells", "worksheets"} & raw.keys():
        raise ValueError(f"{name} is JSON, but not a notebook: it has no cells.")
    major = raw.setdefault("nbformat", 4 if "cells" in raw else 3)
    if major not in (2, 3, 4, "2", "3", "4"):
        raise ValueError(f"{name} is in nbformat {major!r:.20}, and only 2 to 4 can be read.")
    raw["nbformat"] = int(major)  # some JSON tools write 4.0, or "4"
    try:
        notebook = _current(raw)
        _check_language(notebook, name)
        fault = next(iter_validate(notebook, relax_add_props=True), None)
    except (AttributeError, LookupError, TypeError, RecursionError, nbformat.ValidationError):
        raise ValueError(f"{name} is not laid out as nbformat {major} says. {_ADVICE}") from None
    if fault:
        place, cause = "/".join(map(str, fault.absolute_path)), fault.message
        if fault.validator == "oneOf" and isinstance(fault.instance, dict):
            # The schema's own words begin with the whole cell, and do not say what is wrong.
            kind = fault.instance.get("cell_type", fault.instance.get("output_type"))
            cause = f"its type, {kind!r}, is unknown"
        raise ValueError(f"{name} is not valid at {place}: {one_line(cause, 80)}. {_ADVICE}")
    return notebook


def _current(raw: dict[str, Any]) -> NotebookNode:
    raw["metadata"] = raw.get("metadata") or {}
    if (spec := raw["metadata"].get("kernelspec")) is not None:
        spec["name"] = spec.get("name") or "python3"
        spec["display_name"] = spec.get("display_name") or spec["name"]
    if raw["nbformat"] < 4:
        cells = [cell for sheet in raw["worksheets"] for cell in sheet["cells"]]
        if language := next((cell["language"] for cell in cells if "language" in cell), None):
            raw["metadata"].setdefault("language", language)
        logging.disable(logging.WARNING)  # the converter logs pages of schema for a small flaw
        try:
            raw = nbformat.convert(nbformat.versions[raw["nbformat"]].to_notebook_json(raw), 4)
        finally:
            logging.disable(logging.NOTSET)
    raw["nbformat_minor"] = v4.nbformat_minor
    ids: set[str] = set()
    for number, cell in enumerate(raw["cells"], 1):
        _repair(cell, number, ids)
    notebook: NotebookNode = v4.to_notebook_json(raw)
    return notebook


def _repair(cell: dict[str, Any], number: int, ids: set[str]) -> None:
    """Fill in what older versions, output strippers and hand edits leave out."""
    name = cell.get("id")
    if not isinstance(name, str) or name in ids or not re.fullmatch(r"[\w-]{1,64}", name, re.A):
        name = f"cell-{number}"
        cell["id"] = name = uuid.uuid4().hex[:8] if name in ids else name
    ids.add(name)
    cell["metadata"] = cell.get("metadata") or {}
    if cell["cell_type"] == "code":
        cell["metadata"].pop("execution", None)  # the times of an earlier run
        if "skip-execution" not in tags(cell):
            cell.update(outputs=[], execution_count=None)
        cell.setdefault("outputs", [])
        cell.setdefault("execution_count", None)
    elif cell["cell_type"] in _KINDS:
        cell.pop("outputs", None)
        cell.pop("execution_count", None)


def tags(cell: dict[str, Any]) -> list[str]:
    return list(cell["metadata"].get("tags") or ())


def _check_language(notebook: NotebookNode, name: str) -> None:
    metadata = notebook.metadata
    language = (
        metadata.get("kernelspec", {}).get("language")
        or metadata.get("language_info", {}).get("name")
        or metadata.get("language")
        or "python"
    )
    if not re.match("i?python", language, re.I):
        raise ValueError(
            f"{name} is a notebook in {one_line(language, 40)}. Only Python runs here."
        )


def write(notebook: NotebookNode, path: Path) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(encodable(v4.writes(notebook)).encode() + b"\n")
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
