"""kernelpool shell"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import typer

from ..config import LEASES
from ..jupyter.kernelspec import DEFAULTS
from ..kernel.transcript import Transcript
from .errors import exit_code
from .settings import CommandSettings, takes_settings
from .single import Inputs, check_inputs, single_session
from .terminal import Printer

if TYPE_CHECKING:
    from ..jupyter.driver import Driver
    from ..jupyter.prompt import Keyboard, Pipe


@takes_settings(without=[LEASES, "store", "store_size", "store_expiry"], defaults=DEFAULTS)
def shell(settings: CommandSettings, inputs: Inputs = None) -> None:
    """Open an interactive prompt in a sandbox."""
    from ..jupyter.driver import Driver
    from ..jupyter.prompt import Keyboard, Pipe

    check_inputs(inputs or [])
    with single_session(settings.pool, inputs or []) as session:
        driver = Driver(session)
        if sys.stdin and sys.stdin.isatty():
            print(driver.kernel_info()["banner"] + "Ctrl-C stops a cell. Ctrl-D leaves.\n")
            _repl(driver, Keyboard(driver))
        else:
            raise typer.Exit(_repl(driver, Pipe(driver)))


def _repl(driver: Driver, source: Keyboard | Pipe) -> int:
    """Run cells until there are no more, and give the exit code of the last."""
    from ..jupyter.executor import EXIT_COMMANDS

    printer, code = Printer(), 0
    while (cell := source.cell()) is not None and cell.strip() not in EXIT_COMMANDS:
        if not cell.strip():
            continue
        code = exit_code(driver.execute(cell, Transcript(printer), source.answer))
        printer.end_line("stderr")
        if driver.interrupted and not source.interactive:
            raise KeyboardInterrupt
    return code
