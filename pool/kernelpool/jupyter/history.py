"""The inputs of one kernel. The host keeps them, so they outlast a sandbox."""

from __future__ import annotations

from collections import deque
from fnmatch import fnmatchcase
from typing import Any

from ..limits import MIB

_MAX_ENTRIES = 1000
_MAX_CHARS = 4 * MIB


class InputHistory:
    def __init__(self) -> None:
        self._entries: deque[tuple[int, str, str | None]] = deque()
        self._chars = 0

    def add(self, number: int, code: str, value: str | None) -> None:
        value = value and value[:1000]
        self._entries.append((number, code, value))
        self._chars += len(code)
        while len(self._entries) > _MAX_ENTRIES or self._chars > _MAX_CHARS:
            self._chars -= len(self._entries.popleft()[1])

    def reply(self, request: dict[str, Any]) -> dict[str, Any]:
        """The answer to a `history_request`. There is one history session, number 1."""

        def number(name: str, default: int) -> int:
            value = request.get(name)
            return value if type(value) is int else default

        access, found = request.get("hist_access_type"), list(self._entries)
        if access == "range":
            start, stop = number("start", 0), number("stop", 0) or 2**63
            ours = number("session", 0) in (0, 1)
            found = [entry for entry in found if ours and start <= entry[0] < stop]
        else:
            if access == "search":
                pattern = str(request.get("pattern") or "*")[:200]
                found = [entry for entry in found if fnmatchcase(entry[1], pattern)]
                if request.get("unique"):
                    found = sorted({entry[1]: entry for entry in found}.values())
            found = found[max(len(found) - number("n", len(found)), 0) :]
        rows = [
            [1, n, [code, value] if request.get("output") else code] for n, code, value in found
        ]
        return {"status": "ok", "history": rows}
