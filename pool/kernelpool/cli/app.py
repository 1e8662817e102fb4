"""Puts the commands together, and runs one."""

from __future__ import annotations

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from ..backends.choice import tell_every_choice
from . import errors
from .commands import COMMANDS


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    if os.getpid() == 1:  # a container's first process ignores a signal that it has no handler for
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if sys.stderr and sys.stderr.isatty():
        tell_every_choice()
    try:
        code = _invoke(list(sys.argv[1:] if arguments is None else arguments))
        if sys.stdout:
            sys.stdout.flush()
    except (KeyboardInterrupt, typer.Abort):
        return errors.INTERRUPTED
    except BrokenPipeError:
        # Else Python's own flush at exit would fail again, aloud.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return errors.BROKEN_PIPE
    except Exception as error:
        if os.environ.get("KERNELPOOL_DEBUG"):
            raise
        return errors.report(error)
    return code


def _invoke(arguments: list[str]) -> int:
    # Not by calling the app: it would end a broken pipe with 1, which is a failed cell's code.
    command = _assemble()
    try:
        with command.make_context("kernelpool", arguments or ["--help"]) as context:
            command.invoke(context)
    except typer.Exit as done:
        return done.exit_code
    return 0


def _assemble() -> Any:
    # Any, since the class is Click's in older Typers and private in newer ones.
    app = typer.Typer(
        add_completion=False, context_settings={"help_option_names": ["-h", "--help"]}
    )
    app.callback()(_root)
    for name, target in COMMANDS:
        module, _, attribute = target.partition(":")
        command = getattr(importlib.import_module(f".{module}", __package__), attribute)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    root: Any = typer.main.get_command(app)
    root.commands = {name: root.commands[name] for name, _ in COMMANDS}  # Typer puts groups last
    _hide_switch_metavars(root, None)
    return root


def _hide_switch_metavars(command: Any, parent: Any) -> None:
    """Typer's help shows <bool> after a switch, as if it took a value."""
    context = command.context_class(command, parent, **command.context_settings)
    for parameter in command.get_params(context):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for inner in getattr(command, "commands", {}).values():
        _hide_switch_metavars(inner, context)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"kernelpool {version('kernelpool')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Warm, stateful, isolated Python kernels for AI agents. Start with `kernelpool demo`."""
