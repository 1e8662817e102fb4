"""Runs a notebook's cells, and puts their outputs in it."""

from __future__ import annotations

import re

import nbformat
from nbformat import NotebookNode

from ..kernel.transcript import Transcript
from ..result import Result
from .driver import Driver
from .ipynb import tags


def runnable(notebook: NotebookNode) -> list[NotebookNode]:
    return [
        cell
        for cell in notebook.cells
        if cell.cell_type == "code" and cell.source.strip() and "skip-execution" not in tags(cell)
    ]


def passed(cell: NotebookNode, result: Result) -> bool:
    """The tag allows an exception. After a death, the cells that follow would lack their state."""
    return result.ok or (result.status == "error" and "raises-exception" in tags(cell))


class Runner:
    def __init__(self, notebook: NotebookNode, driver: Driver) -> None:
        self._driver = driver
        self._transcripts: list[tuple[NotebookNode, Transcript]] = []
        language = driver.kernel_info()["language_info"]
        notebook.metadata.language_info = nbformat.from_dict(language)
        notebook.metadata.pop("widgets", None)  # the state of outputs that are gone

    def run(self, cell: NotebookNode) -> Result:
        transcript = Transcript(earlier=self._transcripts[-1][1] if self._transcripts else None)
        self._transcripts.append((cell, transcript))
        result = self._driver.execute(re.sub("\r\n?", "\n", cell.source), transcript)
        cell.execution_count = self._driver.count
        return result

    def fill(self) -> None:
        """Put into the notebook all that has been shown so far."""
        for cell, transcript in self._transcripts:
            cell.outputs = nbformat.from_dict(transcript.outputs())
