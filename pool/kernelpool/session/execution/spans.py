"""The span of a cell."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from ... import tracing
from ...result import Result
from .cell import Cell


async def traced(
    perform: Callable[[Cell], Awaitable[Result]], cell: Cell, **attributes: str
) -> Result:
    if not cell.is_code:
        return await perform(cell)
    with tracing.span("cell", **attributes) as set_attributes:
        result = await perform(cell)
        set_attributes(status=result.status, **vars(result.usage))
    return result
