"""Puts a cell's outputs together, and fits them into a number of characters."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from ..text import count, shorten, without_escapes
from .folding import fold
from .items import text_of
from .screen import Block, Screen

_LEAST_SHARE = 500  # a line or an item is not shortened below this to make room for others
_MOST_HTML = 2**20  # of all items together: 16 MiB of tags would take the host many seconds


class Page:
    def __init__(self, outputs: list[dict[str, Any]]) -> None:
        pages = [len(page) for o in outputs if (page := o.get("data", {}).get("text/html"))]
        most_html = _MOST_HTML
        if sum(pages) > _MOST_HTML:
            most_html = _share(pages, _MOST_HTML) or _MOST_HTML // len(pages)
        self._blocks: list[Block] = []
        screens: dict[str, Screen] = {}
        for output in outputs:
            if output["output_type"] == "stream":
                if (name := output["name"]) not in screens:
                    screens[name] = Screen(name, self._blocks)
                screens[name].write(output["text"])
            elif (text := text_of(output, most_html)) is not None:
                self.add_item(text)
                if "stdout" in screens:  # a bar on stderr goes on in its own line
                    screens["stdout"].leave()
        self._blocks = [block for block in fold(self._blocks) if not _is_gap(block)]

    def add_item(self, text: str) -> None:
        if not text.isprintable():
            lines: list[Block] = []
            Screen("item", lines).write(without_escapes(text) + "\n")
            text = "\n".join(line.text for line in lines)
        self._blocks.append(Block("item", [text]))

    def text(self, room: int) -> str:
        """What is too long loses first stderr and status lines, then the middle of its longest
        items, and only then the middle of the whole."""
        texts = [block.text for block in self._blocks]
        whole = _joined(texts)
        if len(whole) <= room:
            return whole
        is_minor = [block.source == "stderr" or block.redrawn for block in self._blocks]
        minor = [n for n, flag in enumerate(is_minor) if flag]
        major = [n for n, flag in enumerate(is_minor) if not flag]
        reserved = min(_size(texts[n] for n in minor), room // 4)
        if not (share := _share([len(texts[n]) for n in major], room - reserved)):
            return shorten(whole, room)
        for n in major:
            texts[n] = shorten(texts[n], share)
        kept = _ends([texts[n] for n in minor], room - _size(texts[n] for n in major))
        shown = dict(zip(minor, kept, strict=True))
        chosen = (shown.get(n, text) for n, text in enumerate(texts))
        return shorten(_joined(text for text in chosen if text is not None), room)


def _is_gap(block: Block) -> bool:
    """A line that was erased, or that a bar only stepped over."""
    return (block.redrawn or block.source == "stderr") and not block.text.strip()


def _joined(texts: Iterable[str]) -> str:
    return "\n".join(texts).strip("\n")


def _size(texts: Iterable[str]) -> int:
    return sum(len(text) + 1 for text in texts)


def _share(sizes: list[int], room: int) -> int | None:
    """The most characters that each may keep for all to fit, unless that is too few."""

    def total(share: int) -> int:
        return sum(min(size, share) + 1 for size in sizes)

    if total(_LEAST_SHARE) > room:
        return None
    shares = range(_LEAST_SHARE, max(room, _LEAST_SHARE) + 1)
    return shares[bisect_right(shares, room, key=total) - 1]


def _ends(lines: list[str], room: int) -> list[str | None]:
    """The first and the last lines that fit. One of the others says how many are left out."""
    if _size(lines) <= room:
        return list(lines)
    room -= 80
    if share := _share([len(line) for line in lines], room):
        return [shorten(line, share) for line in lines]
    kept: list[str | None] = [None] * len(lines)
    for order in (range(len(lines)), reversed(range(len(lines)))):
        left = room // 2
        for n in order:
            line = shorten(lines[n], _LEAST_SHARE)
            if (left := left - len(line) - 1) < 0:
                break
            kept[n] = line
    if gaps := [n for n, line in enumerate(kept) if line is None]:
        missing = sum(lines[n].count("\n") + 1 for n in gaps)
        kept[gaps[0]] = f"[… {count(missing, 'line')} of stderr and status cut …]"
    return kept
