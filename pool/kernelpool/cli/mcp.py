"""kernelpool mcp"""

from __future__ import annotations

import asyncio
import signal

from .errors import needs_extra, say
from .settings import CommandSettings, takes_settings

_FOR_MANY = ["max_sessions", "max_waiting", "lease_timeout", "store", "store_size", "store_expiry"]
_FOR_MANY += ["max_memory", "profiles"]


@takes_settings(without=_FOR_MANY, defaults={"warm": 1})
def mcp(settings: CommandSettings) -> None:
    """Give an MCP client a sandbox, over standard input and output."""
    with needs_extra("server"):
        from ..pool import LocalPool
        from ..server.mcp import stdio

    pool = LocalPool(**settings.pool)
    # Nothing can wake the thread that reads stdin, and the sandboxes end with the process anyway.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    asyncio.run(stdio.serve(pool, say))
