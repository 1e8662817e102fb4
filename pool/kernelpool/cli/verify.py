"""kernelpool verify"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated

import typer

from ..config import LEASES, STORE
from ..text import count
from .settings import CommandSettings, takes_settings

if TYPE_CHECKING:
    from rich.console import Console

    from ..verify import Report

_STYLES = {"holds": "green", "open": "bold red", "waived": "yellow", "unproven": "red"}


@takes_settings(without=[LEASES, STORE])
def verify(
    settings: CommandSettings,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Test each control of a sandbox that has your settings. Exits with 1 unless all hold."""
    from rich.console import Console

    from ..verify import verify as run_checks

    # Started by the first check, since the image's build has a display of its own.
    status = Console(stderr=True).status("")

    def show(control: str) -> None:
        status.update(f"Testing: {control}")
        status.start()

    try:
        report = run_checks(settings.pool, show)
    finally:
        status.stop()
    if as_json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        # A sandbox's words are in the report, so none of it is markup.
        console = Console(markup=False, emoji=False, highlight=False)
        if not console.is_terminal:
            console.width = 400  # one line for each control, for grep and for logs
        _print(console, report)
    if not report.ok:
        raise typer.Exit(1)


def _print(console: Console, report: Report) -> None:
    from rich.table import Table
    from rich.text import Text

    controls = Table("control", "state", "evidence", box=None, pad_edge=False)
    for column in controls.columns[:2]:
        column.no_wrap = True
    for row in report.walls:
        controls.add_row(row.wall, Text(row.state, _STYLES[row.state]), row.evidence)
    host = Table("host", "", box=None, pad_edge=False)
    for name, value in report.host.items():
        host.add_row(name, value)
    with console.capture() as tables:
        console.print(controls, "", host, "", *report.advice, sep="\n")
    print("\n".join(line.rstrip() for line in tables.get().rstrip().splitlines()), end="\n\n")
    console.print(_summary(report), style="green" if report.ok else "bold red")


def _summary(report: Report) -> str:
    parts = [f"{len(report.named('holds'))} of {count(len(report.walls), 'control')} hold."]
    for state in ("open", "unproven", "waived"):
        if names := report.named(state):
            parts.append(f"{state.capitalize()}: {', '.join(names)}.")
    return " ".join(parts)
