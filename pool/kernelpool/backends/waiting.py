"""A time limit that never costs a cancellation."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from ..tasks import settled

T = TypeVar("T")


async def within(work: Awaitable[T], seconds: float) -> T:
    """As asyncio.wait_for, which before Python 3.12 drops a cancellation that meets the result."""
    task = asyncio.ensure_future(work)
    # Fetching the error keeps asyncio from logging it as forgotten.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        if await settled(task, seconds):
            return task.result()
    finally:
        if task.cancel():
            await settled(task, None)
    raise asyncio.TimeoutError
