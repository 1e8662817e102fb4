"""Printed text in whole lines, for clients that take each message for one."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

HOLD_SECONDS = 0.2  # as long as ipykernel holds all text


class WholeLines:
    """A sandbox's text is cut anywhere, even inside a number, and AutoGen puts a newline between
    any two messages. Finished lines go at once; the rest of one waits a moment for its end."""

    def __init__(self) -> None:
        self._stream: object = None
        self._rest = ""
        self._send: Callable[[str], None] = lambda _: None
        self._timer: asyncio.TimerHandle | None = None

    def add(self, stream: object, text: str, send: Callable[[str], None]) -> None:
        """Text is joined only to that of an equal `stream`."""
        if stream != self._stream:
            self.flush()
        self._stream, self._send = stream, send
        if end := text.rfind("\n") + 1:
            self._rest += text[:end]
            self.flush()
        self._rest += text[end:]
        if self._rest and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(HOLD_SECONDS, self.flush)

    def flush(self) -> None:
        """Call it before any other output, which keeps the order."""
        if self._timer:
            self._timer.cancel()
        text, self._rest, self._timer = self._rest, "", None
        if text:
            self._send(text)
