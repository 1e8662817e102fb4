"""kernelpool run analysis.ipynb"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
from pathlib import Path

from nbformat import NotebookNode

from ..config import Options, check_code
from ..decoding import decode
from ..jupyter import ipynb
from ..jupyter.driver import Driver
from ..jupyter.runner import Runner, passed, runnable
from ..limits import MIB, Limits, format_size
from ..result import Result
from ..sync import Session
from ..text import count, one_line
from . import errors, outputs
from .single import single_session
from .terminal import Printer

_MAX_BYTES = 512 * MIB


def run_notebook(
    path: Path, inputs: list[Path], output: Path | None, as_json: bool, options: Options
) -> int:
    """Write NAME.executed.ipynb, into `output` or beside the notebook, and give the exit code."""
    notebook = ipynb.parse(_read(path), str(path))
    cells = runnable(notebook)
    for cell in cells:
        check_code(cell.source)
    target = (output or path.parent) / f"{path.stem}.executed.ipynb"
    outputs.prepare(target.parent)
    if target.is_dir() or (target.exists() and target.samefile(path)):
        raise ValueError(f"The result cannot be written to {target}. Choose another --output.")

    printer, code, complete = Printer(), 0, True
    results: list[Result] = []
    with single_session(options, inputs, carry_files=output is not None) as session:
        before = session.files.list() if output else []
        driver = Driver(session)
        runner = Runner(notebook, driver)
        try:
            for cell in cells:
                results.append(result := _with_progress(runner, cell, len(results) + 1, len(cells)))
                if not passed(cell, result):
                    code = errors.exit_code(result)
                    _show_failure(printer, result)
                elif result.notice:
                    printer.say(result.notice)
                if driver.interrupted:
                    code = errors.INTERRUPTED
                if code:
                    break
            if output and results:
                _protect_notebook(session, path, output, printer)
                limit = options.get("limits", Limits()).workspace
                complete = outputs.save(
                    session, _merge(results), before, output, limit, printer.say
                )
        finally:
            runner.fill()
            ipynb.write(notebook, target)

    stopped = f"Stopped at cell {len(results)} of {len(cells)}"
    ran = stopped if code else f"Ran {count(len(cells), 'cell')}"
    printer.say(f"{ran}. The result is in {target}")
    if not output and (made := {file.path for result in results for file in result.files}):
        printer.say(f"The cells made {count(len(made), 'file')}. Add --output DIR to keep them.")
    code = code or (0 if complete else errors.FAILURE)
    if as_json:
        summary = {"ok": not code, "exit_code": code, "notebook": str(target)}
        print(json.dumps(summary | {"cells": [result.to_dict() for result in results]}))
    return code


def _read(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{path} is over {format_size(_MAX_BYTES)}. Clear its outputs.")
    return decode(data, str(path))


def _with_progress(runner: Runner, cell: NotebookNode, number: int, total: int) -> Result:
    """The line begins before the cell does, so that a slow one can be seen."""
    label = one_line(cell.source.strip().partition("\n")[0], 50)
    print(
        f"[{number:>{len(str(total))}}/{total}] {label:<50} ", end="", file=sys.stderr, flush=True
    )
    outcome = ""
    try:
        result = runner.run(cell)
        expected = ", as expected" if not result.ok and passed(cell, result) else ""
        outcome = f"{result.seconds:6.2f} s  {result.status}{expected}"
        return result
    finally:
        print(outcome, file=sys.stderr, flush=True)


def _show_failure(printer: Printer, result: Result) -> None:
    if error := result.error:
        fields = {"ename": error.name, "evalue": error.value, "traceback": [error.traceback]}
        printer({"output_type": "error", **fields})
    printer.finish(result)


def _merge(results: list[Result]) -> Result:
    """The run as one cell, for its files. Its plots are in the notebook."""
    files = [file for result in results for file in result.files]
    return dataclasses.replace(results[-1], files=files, images=[])


def _protect_notebook(session: Session, notebook: Path, output: Path, printer: Printer) -> None:
    """A file that a cell made must not land on the notebook itself."""
    with contextlib.suppress(ValueError, FileNotFoundError, NotADirectoryError):
        session.files.remove(name := notebook.resolve().relative_to(output.resolve()))
        printer.say(f"The sandbox's {name} is not saved, as it would replace the notebook.")
