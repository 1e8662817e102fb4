"""kernelpool serve"""

from __future__ import annotations

from ..limits import real_number
from ..wire import DEFAULT_HOST, DEFAULT_PORT
from . import parsers
from .errors import needs_extra
from .settings import CommandSettings, Setting, takes_settings

HOST = Setting("host", parsers.NAME, "The service's address.", default=DEFAULT_HOST)
PORT = Setting("port", parsers.INTEGER, "The service's port.", default=DEFAULT_PORT)
TOKENS = parsers.Parser("TOKEN", "text, or a list of tokens", parsers.NAMES.read, many=True)

_OWN = [
    HOST,
    PORT,
    Setting("token", TOKENS, "A client's token. Repeatable. One is made if none is given."),
    Setting("server_names", parsers.NAMES, "Its host names, besides localhost or an address."),
    Setting("drain_timeout", parsers.SECONDS, "How long cells get after SIGTERM.", default=60),
    Setting("log_level", parsers.NAME, "debug, info, warning or error.", default="info"),
]


@takes_settings(own=_OWN)
def serve(settings: CommandSettings) -> None:
    """Serve a pool over HTTP, MCP, and the protocols of E2B and Kernel Gateway."""
    with needs_extra("server"):
        from ..pool import LocalPool
        from ..server import logs, process, runner
        from ..server.service import Service

    drain = real_number("drain_timeout", settings["drain_timeout"], 0)
    if (level := settings["log_level"].lower()) not in logs.LEVELS:
        raise ValueError(f"log_level={level!r} must be one of {', '.join(logs.LEVELS)}.")
    pool = LocalPool(**settings.pool)
    service = Service(pool, settings["token"] or (), settings["server_names"] or ())
    with runner.listen(settings["host"], settings["port"]) as listener:
        logs.log_to_stderr(level)
        process.serve_until_signalled(service, listener, drain)
