"""Asks a sandbox what it holds. None of its answers is trusted."""

from __future__ import annotations

import errno
from collections.abc import Awaitable, Callable

from ...kernel import Kernel, Message
from ...records import Variable
from ...result import Result
from ...tasks import settled
from ...text import one_line
from .cell import Cell


async def variables(request: Callable[[Cell], Awaitable[Result]], seconds: float) -> list[Variable]:
    message = Message("kernelpool_request", {"op": "variables"})
    for _ in range(2):  # if the kernel dies, its replacement answers
        result = await request(cell := Cell(message, seconds, quiet=True))
        if result.status == "timeout":
            raise TimeoutError(errno.ETIMEDOUT, f"The kernel gave no answer in {seconds:g} s")
        if cell.reply is not None:
            rows = cell.reply.get("rows")
            return [
                Variable(*(one_line(str(text), 120) for text in row))
                for row in (rows[:1000] if isinstance(rows, list) else ())
                if isinstance(row, list) and len(row) == 3
            ]
    raise OSError(errno.EIO, f"The kernel died instead of answering. {result.notice}")


async def memory(kernel: Kernel) -> int | None:
    """The bytes that the sandbox says it holds, if it says so at once."""
    answer = kernel.call("memory")
    frame = answer.result() if await settled(answer, 1) else None
    held = frame.meta.get("held") if frame else None
    return held if type(held) is int and 0 < held <= kernel.limits.memory else None
