"""What a terminal would end up showing of one stream: a redrawn line in its last state only."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from ..text import without_escapes

_CONTROL = re.compile(r"(\x1b\[\d{0,4}(?:;\d{0,4})?[ABDEFGHJK]|\x08+)")
_HEIGHT = 100  # the rows that the cursor can go back over


@dataclass(slots=True, eq=False)
class Block:
    """A line of a stream, several that can no longer change, or a displayed item."""

    source: str
    pieces: list[str] = field(default_factory=list)
    redrawn: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Screen:
    """Each stream has its own, so a bar on stderr erases nothing of stdout's.

    A row joins `blocks`, which the streams share, when the cursor first writes in it or leaves it.
    """

    def __init__(self, name: str, blocks: list[Block]) -> None:
        self._name, self._blocks = name, blocks
        self._rows: list[Block] = []
        self._row = 0  # the cursor's; len(self._rows) for one that is not there yet
        self._returned = False  # the cursor has gone back to the start of its row
        self._top: int | None = None  # the first row since the screen was last cleared

    def write(self, text: str) -> None:
        for index, piece in enumerate(_CONTROL.split(text)):
            if index % 2:
                self._control(piece)
            elif piece:
                self._print(without_escapes(piece))

    def leave(self) -> None:
        """Go on below all that is there, as after a displayed item."""
        self._rows, self._row, self._returned, self._top = [], 0, False, None

    def _current(self) -> Block:
        if self._row == len(self._rows):
            self._rows.append(block := Block(self._name))
            self._blocks.append(block)
        return self._rows[self._row]

    def _print(self, text: str) -> None:
        text = text.replace("\r\n", "\n")
        first, *rest = text.split("\n")
        if len(rest) > 2 * _HEIGHT and "\r" not in text:  # a flood should cost little
            rest[_HEIGHT:-_HEIGHT] = ["\n".join(rest[_HEIGHT:-_HEIGHT])]
        self._put(first)
        for line in rest:
            self._current()
            self._row += 1
            self._returned = self._row < len(self._rows)
            self._put(line)

    def _put(self, line: str) -> None:
        _, returned, last = line.rstrip("\r").rpartition("\r")
        if last:
            row = self._current()
            if returned or self._returned:
                row.pieces, row.redrawn = [], True
            row.pieces.append(last)
            self._returned = False
        self._returned |= line.endswith("\r")

    def _control(self, code: str) -> None:
        if code[0] == "\b":
            self._back(len(code))
            return
        action, number = code[-1], int(code[2:-1].partition(";")[0] or 0)
        if action in "AF":
            self._row = max(self._row - max(number, 1), len(self._rows) - _HEIGHT, 0)
            self._returned = True
        elif action in "BE":
            self._row = min(self._row + max(number, 1), len(self._rows))
            self._returned = True
        elif action == "D":
            self._back(max(number, 1))
        elif action == "G":
            self._returned |= number <= 1
        elif action == "K" and (number or self._returned):
            self._erase(self._row, self._row + 1)
        elif action == "J" and not number:
            self._erase(self._row + (not self._returned), len(self._rows))
            del self._rows[self._row + 1 :]
        elif action in "HJ" and (action == "J" or number <= 1):
            # What came before the first clearing stays, as in a terminal's scrollback.
            self._top = len(self._rows) if self._top is None else min(self._top, len(self._rows))
            self._erase(self._top, len(self._rows))
            del self._rows[self._top :]
            self._row = len(self._rows)

    def _back(self, columns: int) -> None:
        row = self._current()
        row.redrawn = True
        while columns and row.pieces:
            piece = row.pieces.pop()
            if len(piece) > 4096:  # so that the next step back copies little
                row.pieces += [piece[at : at + 4096] for at in range(0, len(piece), 4096)]
            elif len(piece) > columns:
                row.pieces.append(piece[:-columns])
                return
            else:
                columns -= len(piece)

    def _erase(self, start: int, stop: int) -> None:
        for row in self._rows[start:stop]:
            row.pieces, row.redrawn = [], True
