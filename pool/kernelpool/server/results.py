"""Renders a result without holding up the other clients."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TypeVar

from ..result import Result

T = TypeVar("T")

# Up to here the work takes a few milliseconds at worst, and usually less than a hop to a thread.
_FEW_OUTPUTS = 8
_FEW_CHARACTERS = 4096


async def render(function: Callable[[Result], T], result: Result) -> T:
    """A flood of short lines can take a second to become text, so that runs in a thread."""
    return function(result) if _is_small(result) else await asyncio.to_thread(function, result)


def _is_small(result: Result) -> bool:
    if len(result.outputs) > _FEW_OUTPUTS:
        return False
    size = 0
    for output in result.outputs:
        parts = (output.get("text", ""), output.get("evalue", ""), *output.get("traceback", ()))
        for part in (*parts, *output.get("data", {}).values()):
            if not isinstance(part, str) or output.get("metadata"):  # JSON, of any size
                return False
            size += len(part)
    return size <= _FEW_CHARACTERS
