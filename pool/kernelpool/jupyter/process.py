"""The process that Jupyter takes for the kernel. It runs no cell: it relays to one sandbox."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from ..config import Options
from ..pool import LocalPool
from ..text import one_line
from . import kernelspec
from .bridge import Bridge
from .provisioner import READY
from .sockets import Sockets

_WATCH_SECONDS = 0.5


def main() -> int:
    parser = argparse.ArgumentParser("kernelpool kernel", allow_abbrev=False)
    parser.add_argument("connection", type=Path)
    parser.add_argument("settings", type=Path)
    parser.add_argument("--report-to", type=int)
    arguments, _ = parser.parse_known_args()  # clients add flags that are meant for ipykernel

    def report(text: str) -> None:
        fd, arguments.report_to = arguments.report_to, None
        if fd is not None:
            with contextlib.suppress(OSError), open(fd, "w", encoding="utf-8") as pipe:
                print(text, file=pipe)
        elif text != READY:
            print(f"kernelpool: {text}", file=sys.stderr)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        asyncio.run(_run(arguments.connection, kernelspec.load_options(arguments.settings), report))
    except Exception as error:
        report(one_line(str(error), 2000))
        return 1
    return 0


async def _run(connection: Path, options: Options, report: Callable[[str], None]) -> None:
    # Bound first: the ports were free when Jupyter chose them, and a sandbox takes a while.
    with contextlib.closing(Sockets(json.loads(connection.read_bytes()))) as sockets:
        serving = asyncio.create_task(_serve(sockets, options, report))
        watching = asyncio.create_task(_until_orphaned())
        watching.add_done_callback(lambda _: serving.cancel())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            await serving


async def _serve(sockets: Sockets, options: Options, report: Callable[[str], None]) -> None:
    pool = LocalPool(**options | {"warm": 1, "idle_timeout": None})
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(pool.close)
        await pool.open()
        pool.stop_refilling()  # a spare for each open notebook would double their memory
        session, seconds = await pool.lease(), kernelspec.INPUT_SECONDS
        bridge = Bridge(session, sockets.publish, input_seconds=seconds, managed=True)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, bridge.interrupt)
        relaying = asyncio.create_task(sockets.serve(bridge))
        bridge.closed.add_done_callback(lambda _: relaying.cancel())
        report(READY)
        await relaying


async def _until_orphaned() -> None:
    """Jupyter names itself, as it may have died before this process first looked."""
    parent = os.getppid()
    jupyter = int(os.environ.get("JPY_PARENT_PID") or parent)
    with contextlib.suppress(ProcessLookupError):
        while os.getppid() == parent:
            with contextlib.suppress(PermissionError):
                os.kill(jupyter, 0)
            await asyncio.sleep(_WATCH_SECONDS)
