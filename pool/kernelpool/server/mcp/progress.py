"""Progress notifications, which keep a client from giving up on a long call."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from mcp.server.session import ServerSession

from ...result import Output
from ...text import one_line

LOOK_SECONDS = 0.5
QUIET_SECONDS = 5.0  # the longest between two notifications


class Progress:
    """The seconds since the call came, with the last line that its cell printed."""

    def __init__(self, client: ServerSession) -> None:
        self._client = client
        self._printed = ""

    def on_output(self, output: Output) -> None:
        if output["output_type"] == "stream":
            self._printed = (self._printed + output["text"][-1000:])[-1000:]

    async def report_until(self, task: asyncio.Task[Any]) -> None:
        """The SDK sends nothing to a client that gave no progress token."""
        started = time.monotonic()
        reported, reported_at = None, started
        while not (await asyncio.wait([task], timeout=LOOK_SECONDS))[0]:
            lines = (one_line(line, 200) for line in reversed(self._printed.splitlines()))
            message, now = next(filter(None, lines), "Running"), time.monotonic()
            if message != reported or now - reported_at >= QUIET_SECONDS:
                reported, reported_at = message, now
                await self._client.report_progress(round(now - started, 1), message=message)
