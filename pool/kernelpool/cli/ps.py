"""kernelpool ps"""

from __future__ import annotations

import asyncio
import json
from typing import Annotated, Any

import typer

from ..config import ENGINE, LEASES, LIMITS, SANDBOX, STORE
from ..limits import MIB
from ..text import one_line
from ..wire import HASH_PREFIX, url_of
from . import parsers
from .errors import needs_extra
from .serve import HOST, PORT, TENANTS, TLS_CERT, TOKENS
from .settings import CommandSettings, Setting, takes_settings

_OWN = [
    Setting("url", parsers.TEXT, "The service's URL, in place of --host and --port."),
    HOST,
    PORT,
    Setting("token", TOKENS, "Whose sessions to list. Repeatable."),
    TENANTS,
    TLS_CERT,
    Setting("ca", parsers.PATH, "The certificates to trust, in place of the usual ones."),
]


@takes_settings(without=[LIMITS, SANDBOX, ENGINE, LEASES, STORE], own=_OWN)
def ps(
    settings: CommandSettings,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    asleep: Annotated[bool, typer.Option("--asleep", help="List those in the store too.")] = False,
) -> None:
    """List the sessions of a running `kernelpool serve`."""
    if not (tokens := [*(settings["token"] or ()), *_tokens_of(settings["tenants"] or {})]):
        raise ValueError("Give the service's token, with --token or in KERNELPOOL_TOKEN.")
    url = settings["url"] or url_of(
        settings["host"], settings["port"], tls=bool(settings["tls_cert"])
    )
    stats, sessions = asyncio.run(_fetch(url, tokens, settings["ca"], asleep))
    if as_json:
        widest = stats.get(None) or next(iter(stats.values()))
        print(json.dumps({"stats": widest, "sessions": sessions}))
        return
    rows = [("SANDBOX", "STATE", "MEMORY", "TENANT", "KEY"), *map(_row, sessions)]
    width = max(len(row[3]) for row in rows) + 2 if len(stats) > 1 else 0
    for sandbox, state, memory, owner, key in rows if sessions else ():
        print(f"{sandbox:<14}{state:<14}{memory:>10}  {owner:<{width}.{width}}{key}")
    summary = "{leased} of {max_sessions} sessions in use, {waiting} waiting, {warm} warm."
    for tenant, counts in stats.items():
        print(one_line(f"{tenant}: " * bool(tenant) + summary.format(**counts)))


def _tokens_of(tenants: dict[str, dict[str, Any]]) -> list[str]:
    """One of each tenant that has any which is not a hash."""
    usable = (
        [token for token in table.get("tokens", ()) if not str(token).startswith(HASH_PREFIX)]
        for table in tenants.values()
    )
    return [tokens[0] for tokens in usable if tokens]


async def _fetch(
    url: str, tokens: list[str], ca: str | None, asleep: bool
) -> tuple[dict[str | None, dict[str, Any]], list[dict[str, Any]]]:
    """The counts, by the tenant that they are of or None for the pool's, and the sessions."""
    with needs_extra("server"):
        from ..remote.pool import ServicePool

    stats = {}
    sessions: dict[str, dict[str, Any]] = {}
    for token in dict.fromkeys(tokens):
        pool = ServicePool(url, token, ca)
        try:
            await pool.open()
            about = await pool.http.ask("GET", "/pool")
            stats[about.get("stats_of")] = about["stats"]
            found = await pool.http.ask("GET", f"/sessions?memory=true&asleep={asleep}")
            if not found.get("complete", True):
                typer.echo("A replica did not answer, so its sessions may be missing.", err=True)
            # By lease, since two of the tokens may be one tenant's.
            whose = {"tenant": about.get("stats_of")}
            sessions |= {session["lease"]: session | whose for session in found["sessions"]}
        finally:
            await pool.close()
    return stats, list(sessions.values())


def _row(session: dict[str, Any]) -> tuple[str, str, str, str, str]:
    idle = session["idle_seconds"]
    idle_for = f"idle {idle:.0f} s" if idle < 120 else f"idle {idle / 60:.0f} min"
    return (
        one_line(session["sandbox_id"] or "-")[:12],
        "asleep" if session.get("asleep") else "running" if session["busy"] else idle_for,
        f"{session['memory'] / MIB:,.0f} MiB" if session["memory"] else "-",
        one_line(session["tenant"] or "-"),
        one_line(session["name"]),
    )
