"""kernelpool serve"""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

from ..limits import real_number
from ..wire import DEFAULT_HOST, DEFAULT_PORT
from . import parsers
from .errors import needs_extra
from .settings import CommandSettings, Setting, takes_settings

HOST = Setting("host", parsers.NAME, "The service's address.", default=DEFAULT_HOST)
PORT = Setting("port", parsers.INTEGER, "The service's port.", default=DEFAULT_PORT)
TOKENS = parsers.Parser("TOKEN", "text, or a list of tokens", parsers.NAMES.read, many=True)


def _tenants(value: Any, folder: Path) -> dict[str, dict[str, Any]]:
    """Tables from the file, or the same as JSON. The service checks what is in them."""
    tables = json.loads(value) if isinstance(value, str) else value
    if not (isinstance(tables, dict) and all(isinstance(t, dict) for t in tables.values())):
        raise TypeError
    for table in tables.values():
        for key, parser in (("max_timeout", parsers.SECONDS), ("max_sessions", parsers.INTEGER)):
            if isinstance(text := table.get(key), str):
                with contextlib.suppress(ValueError):
                    table[key] = parser.read(text, folder)
    return tables


TENANTS = Setting(
    "tenants",
    parsers.Parser("JSON", "a [tenants.NAME] table for each, or the same in JSON", _tenants),
    "Named tenants, with their tokens and quotas.",
)
TLS_CERT = Setting("tls_cert", parsers.PATH, "The service's certificate chain, for HTTPS.")

_OWN = [
    HOST,
    PORT,
    Setting("token", TOKENS, "A client's token. Repeatable. One is made if none is given."),
    TENANTS,
    TLS_CERT,
    Setting("tls_key", parsers.PATH, "The certificate's private key, unless that file holds it."),
    Setting("server_names", parsers.NAMES, "Its host names, besides localhost or an address."),
    Setting("public_url", parsers.NAME, "Where browsers reach it, for download links."),
    Setting("advertise_url", parsers.NAME, "Where the other replicas on its S3 store reach it."),
    Setting("session_header", parsers.NAME, "The header that holds an MCP call's session key."),
    Setting("drain_timeout", parsers.SECONDS, "How long cells get after SIGTERM.", default=60),
    Setting("log_level", parsers.NAME, "debug, info, warning or error.", default="info"),
]


@takes_settings(own=_OWN)
def serve(settings: CommandSettings) -> None:
    """Serve a pool over HTTP, MCP, and the protocols of E2B and Kernel Gateway."""
    with needs_extra("server"):
        from ..pool import LocalPool
        from ..server import logs, process, runner
        from ..server.reloading import Reloader
        from ..server.service import Service, Tables
        from ..server.tls import Tls

    def read_tokens() -> tuple[list[str], Tables]:
        latest = settings.reread()
        return latest["token"] or [], latest["tenants"] or {}

    drain = real_number("drain_timeout", settings["drain_timeout"], 0)
    if (level := settings["log_level"].lower()) not in logs.LEVELS:
        raise ValueError(f"log_level={level!r} must be one of {', '.join(logs.LEVELS)}.")
    if settings["tls_key"] and not settings["tls_cert"]:
        raise ValueError("tls_key is given without tls_cert. Give both.")
    service = Service(
        LocalPool(**settings.pool),
        settings["token"] or (),
        settings["server_names"] or (),
        settings["tenants"],
        Tls(settings["tls_cert"], settings["tls_key"]) if settings["tls_cert"] else None,
        settings["public_url"],
        settings["session_header"],
        settings["advertise_url"],
    )
    reloader = Reloader(service, settings.file, read_tokens)
    with runner.listen(settings["host"], settings["port"]) as listener:
        logs.log_to_stderr(level)
        process.serve_until_signalled(service, listener, drain, reloader)
