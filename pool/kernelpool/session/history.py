"""A conversation's latest cells, for session.notebook()."""

from __future__ import annotations

import contextlib
import copy
import time
from collections import deque
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any, TypedDict

from ..limits import MIB
from ..result import Output, Result
from ..text import count, encodable

if TYPE_CHECKING:
    from nbformat import NotebookNode

MAX_CELLS = 1000
MAX_BYTES = 8 * MIB


class PastCell(TypedDict):
    number: int
    code: str
    status: str
    notice: str | None
    outputs: list[Output]
    size: int
    started: float | None  # by the wall clock; a checkpoint need not hold these two
    seconds: float | None


class History:
    def __init__(self, cells: list[PastCell] | None = None) -> None:
        self.cells = deque(cells or ())
        self._size = sum(cell["size"] for cell in self.cells)

    def add(self, code: str, result: Result, output_size: int) -> None:
        outputs, notice = result.outputs, result.notice
        if output_size > MAX_BYTES // 2:
            outputs, output_size = [], 0
            notice = f"{notice or ''} The output was too large to keep.".lstrip()
        past = PastCell(
            number=self.cells[-1]["number"] + 1 if self.cells else 1,
            code=encodable(code),
            status=result.status,
            notice=notice,
            outputs=[_copy(output) for output in outputs],
            size=len(code) + output_size,
            started=time.time() - result.seconds,
            seconds=result.seconds,
        )
        self.cells.append(past)
        self._size += past["size"]
        while len(self.cells) > MAX_CELLS or (self._size > MAX_BYTES and len(self.cells) > 1):
            self._size -= self.cells.popleft()["size"]

    def notebook(self) -> NotebookNode:
        import nbformat

        cells = [_cell(past) for past in self.cells]
        if self.cells and (earlier := self.cells[0]["number"] - 1):
            note = f"*{count(earlier, 'earlier cell')} left out.*"
            cells.insert(0, {"cell_type": "markdown", "id": "gap", "metadata": {}, "source": note})
        metadata = {
            "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
            "language_info": {"name": "python"},
        }
        notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells}
        node: NotebookNode = nbformat.from_dict(notebook)
        return node


def for_notebook(code: str, kernel: str) -> str:
    """A command, or a further kernel's cell, as a cell that a Python notebook can hold."""
    if kernel == "bash":
        return f"%%bash\n{code}"
    return "\n".join([f"# Run in {kernel}:", *(f"# {line}" for line in code.splitlines())])


def _copy(output: Output) -> Output:
    """Enough that a caller who edits a result, say to drop its images, leaves the history alone."""
    return {name: copy.copy(value) for name, value in output.items()}


def _timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _cell(past: PastCell) -> dict[str, Any]:
    number, status, notice = past["number"], past["status"], past["notice"]
    outputs = [
        output | {"execution_count": number} if "execution_count" in output else output
        for output in past["outputs"]
    ]
    if notice and status in ("ok", "error"):
        outputs.append({"output_type": "stream", "name": "stderr", "text": f"{notice}\n"})
    elif notice:
        name = {"oom": "OutOfMemory"}.get(status, status.capitalize())
        error = {"output_type": "error", "ename": name, "evalue": notice, "traceback": [notice]}
        outputs.append(error)
    # With this tag, running the notebook again goes past the cell as the conversation did.
    metadata: dict[str, Any] = {} if status == "ok" else {"tags": ["raises-exception"]}
    if (started := past["started"]) is not None and (seconds := past["seconds"]) is not None:
        with contextlib.suppress(ValueError, OverflowError, OSError):  # from a checkpoint's file
            metadata["execution"] = {  # as nbclient records it, and JupyterLab shows it
                "iopub.execute_input": _timestamp(started),
                "shell.execute_reply": _timestamp(started + seconds),
            }
            metadata["kernelpool"] = {"seconds": round(seconds, 6)}
    return {
        "cell_type": "code",
        "id": f"cell-{number}",
        "execution_count": number,
        "metadata": metadata,
        "source": past["code"],
        "outputs": outputs,
    }
