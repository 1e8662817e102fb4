"""Folds what repeats and says little: warnings, finished progress bars, libraries' frames."""

from __future__ import annotations

import re
from collections import defaultdict
from itertools import groupby

from ..text import count
from .screen import Block

# As Python prints one. pandas' ChainedAssignmentError is a warning too.
_CATEGORY = re.compile(r"(?:Warning|AssignmentError): ")
_WARNING = re.compile(rf"[^\s:][^:]{{0,500}}:\d{{1,9}}: (?=\w{{0,80}}{_CATEGORY.pattern})")
_WARNING_LINES = 15
_LOGGED = re.compile(r"(?i)\bwarn(?:ing)?\b|^findfont: ")
_LIBRARY = re.compile(r"^/\S{1,200}?-packages/")
_GLYPH = re.compile(r"Glyph \d+ \([^()]{0,200}\)")
_NUMBER = re.compile(r"\d+")
# tqdm's, with no values of the user's after the rate.
_BAR = re.compile(r"\[[\d:]{1,12}(?:<[\d:?]{1,12})?, [^,\[\]]{1,30}\] *$")
_FEW = 10  # so many lines that differ only in their numbers are all shown
_SHORT = 2000  # and so many characters of them: the numbers may be the rows that are bad
_FRAME = re.compile(r"^(?!    )", re.MULTILINE)  # its source is indented further
_LIBRARY_FRAME = re.compile(
    r"  File (?:<frozen |/\S{0,200}/python3[\d.]{0,5}/|\S{1,200}\.p(?:yx|xi):)"
)

Unit = list[Block]  # the lines of one warning


def fold(blocks: list[Block]) -> list[Block]:
    blocks = [line for block in blocks for line in _lines_of(block)]
    alike: dict[str, dict[str, list[Unit]]] = defaultdict(lambda: defaultdict(list))
    errors = [block for block in blocks if block.source == "stderr"]
    for unit in _warnings(errors):
        unit[0].pieces = [_LIBRARY.sub("", unit[0].text)]
        message = _message(unit)
        alike[_NUMBER.sub("0", message)][message].append(unit)
    for block in blocks:
        # Numbers on stdout are results, so only exact repeats are folded there.
        if block.source == "stdout" and "\n" not in block.text and _is_logged(block.text):
            alike[f"\n{block.text}"][block.text].append([block])

    hidden: set[Block] = set()
    for variants in alike.values():
        groups = list(variants.values())
        if len(groups) > _FEW and sum(map(len, variants)) > _SHORT:
            groups[2:-1] = [[unit for group in groups[2:-1] for unit in group]]
        for first, *repeats in groups:
            if repeats:
                first[-1].pieces.append(f"\n[and {len(repeats):,} more like this]")
                hidden.update(block for unit in repeats for block in unit)
    bars = [block for block in blocks if block.redrawn and _BAR.search(block.text[-200:])]
    if len(bars) > _FEW:
        bars[0].pieces = [f"[{count(len(bars) - 1, 'progress bar')} left out]"]
        hidden.update(bars[1:-1])
    return [block for block in blocks if block not in hidden]


def fold_frames(traceback: str) -> str:
    """Of a run of frames inside libraries, the one that was called and the one that it ended in."""
    kept = []
    for in_library, run in groupby(_FRAME.split(traceback), _is_in_library):
        frames = list(run)
        if in_library and len(frames) > 3:
            frames[1:-1] = [f"  [{len(frames) - 2:,} frames in libraries]\n"]
        kept += frames
    return "".join(kept)


def _is_in_library(frame: str) -> bool:
    return bool(_LIBRARY_FRAME.match(frame))


def _is_logged(text: str) -> bool:
    lower = text.lower()
    return ("warn" in lower or "findfont" in lower) and bool(_LOGGED.search(text))


def _lines_of(block: Block) -> list[Block]:
    text = block.text
    is_one = block.source == "item" or "\n" not in text
    if is_one or not (_is_logged(text) or _CATEGORY.search(text)):
        return [block]
    return [Block(block.source, [line]) for line in text.split("\n")]


def _warnings(lines: list[Block]) -> list[Unit]:
    """Python's end with the line of source, after a message that may have several lines."""
    units, at = [], 0
    while at < len(lines):
        text, size = lines[at].text, 1
        if _WARNING.match(text):
            for offset, line in enumerate(lines[at + 1 : at + _WARNING_LINES], 2):
                if _WARNING.match(line.text) or line.redrawn:
                    break
                if re.match(r"  \S", line.text):
                    size = offset
                    break
            units.append(lines[at : at + size])
        elif _is_logged(text):
            units.append([lines[at]])
        at += size
    return units


def _message(unit: Unit) -> str:
    """Without the place that it came from: a missing glyph is reported from several."""
    text = "\n".join(block.text for block in unit)
    if glyph := _GLYPH.search(unit[0].text):
        return unit[0].text[glyph.end() :]
    return text
