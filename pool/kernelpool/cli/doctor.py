"""kernelpool doctor"""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Annotated

import typer

from ..config import LEASES, STORE
from .settings import CommandSettings, takes_settings


@takes_settings(without=[LEASES, STORE, "preload", "setup"])
def doctor(
    settings: CommandSettings,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Check that this host can run a pool, and say what to fix. Exits with 1 if it cannot."""
    from ..doctor import diagnose

    found = diagnose(settings.pool)
    if as_json:
        print(json.dumps({"ok": found.ok} | asdict(found), indent=2))
    else:
        for check in found.checks:
            print(f"{check.state:8} {check.name:13} {check.detail}")
        print("\nFor a bug report, copy all of this output.\n")
        for name, value in found.facts.items():
            print(f"{name:17} {value}")
    if not found.ok:
        raise typer.Exit(1)
