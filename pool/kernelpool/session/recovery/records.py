"""Reads the framing of a variables' stream, and its header. The pickles in it stay opaque.

The stream comes from a sandbox, so the work is bounded, and any bytes at all give an answer.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator

from ...limits import MIB
from ...text import one_line
from ..temp_blob import Span

MAX_PARTS = 4096

_LARGE = 256 * 1024  # pickle's own frames stay under this, so such a block is a buffer's bytes
_LONGEST_RUN = 4 * MIB  # of small blocks in one part
_MAX_BLOCKS = 200_000
_MAX_HEADER = 4 * MIB
_MAX_NAMED = 1000
_RECORD_ENDS = (0, 0xFFFFFFFF)


def split(stream: Span) -> tuple[Span, ...]:
    """The same bytes, cut around each large record and each large block."""
    cuts = [0, *itertools.islice(_cuts(stream), MAX_PARTS - 1), stream.size]
    return tuple(
        Span(stream.blob, stream.start + start, end - start)
        for start, end in itertools.pairwise(sorted(set(cuts)))
    )


def _cuts(stream: Span) -> Iterator[int]:
    record = cut = 0
    for start, end, is_last in _blocks(stream):
        large_record, large_block = end - record >= _LARGE, end - start >= _LARGE
        if large_record and cut < record:
            yield (cut := record)
        if large_block and cut < start:
            yield (cut := start)
        if large_block or (large_record and is_last) or end - cut >= _LONGEST_RUN:
            yield (cut := end)
        if is_last:
            record = end


def _blocks(stream: Span) -> Iterator[tuple[int, int, bool]]:
    """Where each block starts and ends, with its length, and whether it ends a record."""
    start = 0
    for _ in range(_MAX_BLOCKS):
        length = int.from_bytes(stream.read(start, 4), "big")
        is_last = length in _RECORD_ENDS
        if (end := start + 4 + (0 if is_last else length)) > stream.size:
            return
        yield start, end, is_last
        start = end


def unsaved(stream: Span) -> tuple[tuple[str, str], ...]:
    """The variables that the stream's header says it lacks."""
    length = int.from_bytes(stream.read(0, 4), "big")
    try:
        return named_reasons(json.loads(stream.read(4, min(length, _MAX_HEADER)))["lost"])
    except (ValueError, LookupError, TypeError, RecursionError):
        return ()


def named_reasons(pairs: object) -> tuple[tuple[str, str], ...]:
    """A sandbox's list of variables, each with a reason, made fit for a notice or a log."""
    return tuple(
        (one_line(pair[0], 40), one_line(pair[1], 60))
        for pair in (pairs[:_MAX_NAMED] if isinstance(pairs, list) else ())
        if isinstance(pair, list) and [type(each) for each in pair] == [str, str]
    )
