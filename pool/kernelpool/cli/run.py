"""kernelpool run"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..arguments import check_language
from ..config import LEASES, STORE, Options, check_code
from ..decoding import decode, read_bounded
from ..limits import Limits
from ..result import Result
from ..spec import WORKSPACE
from ..sync import Session
from ..text import count
from . import errors, outputs
from .settings import CommandSettings, takes_settings
from .single import Inputs, check_inputs, single_session
from .terminal import Printer

_LANGUAGES = {".sh": "bash", ".js": "javascript", ".ts": "typescript", ".r": "r"}


@takes_settings(without=[LEASES, STORE])
def run(
    settings: CommandSettings,
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="A script, a notebook, or - for standard input."),
    ] = None,
    code: Annotated[
        str | None, typer.Option("-c", metavar="CODE", help="Code to run, in place of a file.")
    ] = None,
    language: Annotated[
        str | None,
        typer.Option("--language", metavar="NAME", help="If not python, or the file's own."),
    ] = None,
    inputs: Inputs = None,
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
    check_inputs(inputs or [])
    suffix = script.suffix.lower() if script else ""
    language = check_language(_LANGUAGES.get(suffix, "python") if language is None else language)
    if script and suffix == ".ipynb":
        if language != "python":
            raise ValueError("A notebook runs in Python. Leave out --language.")
        from .notebook import run_notebook

        raise typer.Exit(run_notebook(script, inputs or [], output, as_json, settings.pool))
    if code is None:
        code = _read_script(script)
    check_code(code)
    if output:
        outputs.prepare(output)
    raise typer.Exit(
        _run_cell(code, language, script, inputs or [], output, as_json, settings.pool)
    )


def _read_script(script: Path | None) -> str:
    data = read_bounded(script)
    try:
        return decode(data, str(script or "Standard input"))
    except ValueError as error:
        raise ValueError(f"{error} If it is data for the code, give it with --input.") from None


def _run_cell(
    code: str,
    language: str,
    script: Path | None,
    inputs: list[Path],
    output: Path | None,
    as_json: bool,
    options: Options,
) -> int:
    printer, complete = Printer(), True
    with single_session(options, inputs, carry_files=output is not None) as session:
        if script and language == "python":
            _set_script_name(session, script.name)
        before = session.files.list() if output else []
        on_output = None if as_json else printer
        if language == "bash":  # a script ends with `exit`, which a kernel would take for a crash
            name = script.name if script else "bash"
            result = session.exec(["bash", "-c", code, name], on_output=on_output)
        else:
            result = session.run(code, on_output=on_output, language=language)
        if as_json:
            json.dump(result.to_dict(), sys.stdout)
            print(flush=True)
        else:
            printer.finish(result)
        if output:
            max_bytes = options.get("limits", Limits()).workspace
            complete = outputs.save(session, result, before, output, max_bytes, printer.say)
        elif not as_json and (made := _made(result)):
            printer.say(f"The code made {made}. Add --output DIR to keep what it makes.")
    return errors.exit_code(result) or (0 if complete else errors.FAILURE)


def _set_script_name(session: Session, name: str) -> None:
    """Scripts look for their data beside `__file__`, and name themselves by `sys.argv[0]`."""
    path = f"{WORKSPACE}/{name}"
    session.run(f"__file__ = {path!a}; __import__('sys').argv[:] = [{name!a}]", timeout=30)


def _made(result: Result) -> str:
    things = ((len(result.files), "file"), (len(result.images), "plot"))
    return " and ".join(count(number, noun) for number, noun in things if number)
