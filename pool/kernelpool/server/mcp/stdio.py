"""One client, on standard input and output, with one sandbox."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from mcp.server.stdio import stdio_server

from ...errors import Closed, KernelPoolError
from ...pool import LocalPool
from .server import new_server


async def serve(pool: LocalPool, say: Callable[[str], None]) -> None:
    """Until the input ends. The pool opens meanwhile, as a first image build takes minutes."""

    async def open_pool() -> None:
        try:
            await pool.open()
        except Closed:
            pass
        except (KernelPoolError, OSError, ValueError) as error:
            say(str(error))  # each call tries again, and tells the model if it fails too

    # By key, so that the first result after an idle session's end says what was lost.
    server = new_server(pool, lambda *_: lambda: pool.lease("mcp"))
    # From here on descriptor 1 is a copy of stderr, so nothing can print into the protocol.
    async with stdio_server() as (incoming, outgoing):
        opening = asyncio.create_task(open_pool())
        try:
            await server.run(incoming, outgoing, server.create_initialization_options())
        finally:
            await pool.close()
            await opening
