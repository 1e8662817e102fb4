"""kernelpool run"""

from __future__ import annotations

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ..config import Options, check_code
from ..limits import Limits
from ..result import Result
from ..spec import WORKSPACE
from ..sync import Session
from ..text import count
from . import errors, harvest
from .decoding import decode, read_bounded
from .settings import LEASES, STORE, Chosen, takes_settings
from .single import single_session
from .terminal import Printer


@takes_settings(without=[LEASES, STORE])
def run(
    settings: Chosen,
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="A script, a notebook, or - for standard input."),
    ] = None,
    code: Annotated[
        str | None, typer.Option("-c", metavar="CODE", help="Code to run, in place of a file.")
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            "--input", metavar="PATH", help="A file or folder to copy in, by name. Repeatable."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", metavar="DIR", help="Where to save the code's files and plots."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Run code once in a sandbox, and exit with its code: 124 at the timeout, 137 out of memory."""
    if (file is None) == (code is None):
        raise ValueError("Give one thing to run: a FILE, -c CODE, or - for standard input.")
    script = Path(file) if file not in (None, "-") else None
    _check_inputs(inputs or [])
    if script and script.suffix.lower() == ".ipynb":
        from .notebook import run_notebook

        raise typer.Exit(run_notebook(script, inputs or [], output, as_json, settings.pool))
    if code is None:
        code = decode(read_bounded(script), str(script or "Standard input"))
    check_code(code)
    if output:
        harvest.prepare(output)
    raise typer.Exit(_run_cell(code, script, inputs or [], output, as_json, settings.pool))


def _check_inputs(inputs: list[Path]) -> None:
    for path in inputs:
        path.expanduser().stat()
    for name, times in Counter(path.name for path in set(inputs)).items():
        if times > 1:
            raise ValueError(
                f"{times} inputs are named {name}, and one would replace another in {WORKSPACE}. "
                "Rename one, or give their folders instead."
            )


def _run_cell(
    code: str,
    script: Path | None,
    inputs: list[Path],
    output: Path | None,
    as_json: bool,
    options: Options,
) -> int:
    printer, complete = Printer(), True
    with single_session(options) as session:
        # Carrying files past a timeout takes a second sandbox, so only if they are wanted.
        session._core._seat.carry_files = output is not None
        for path in inputs:
            session.files.upload(path)
        if script:
            _pose_as(session, script.name)
        before = session.files.list() if output else []
        result = session.run(code, on_output=None if as_json else printer)
        if as_json:
            json.dump(result.to_dict(), sys.stdout)
            print(flush=True)
        else:
            printer.finish(result)
        if output:
            room = options.get("limits", Limits()).workspace
            complete = harvest.save(session, result, before, output, room, printer.say)
        elif not as_json and (made := _made(result)):
            printer.say(f"The code made {made}. Add --output DIR to keep what it makes.")
    return exit_code(result) or (0 if complete else errors.FAILURE)


def _pose_as(session: Session, name: str) -> None:
    """Scripts look for their data beside `__file__`, and name themselves by `sys.argv[0]`."""
    path = f"{WORKSPACE}/{name}"
    session.run(f"__file__ = {path!a}; __import__('sys').argv[:] = [{name!a}]", timeout=30)


def _made(result: Result) -> str:
    things = ((len(result.files), "file"), (len(result.images), "plot"))
    return " and ".join(count(number, noun) for number, noun in things if number)


def exit_code(result: Result) -> int:
    # A process has eight bits for it, in which sys.exit(256) would read as success.
    return 0 if result.ok else min(max(result.exit_code, 1), 255)
