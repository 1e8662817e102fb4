"""A job in a service."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ..result import Output, Result, result_from_dict
from ..wire import LONGEST_WAIT, to_segment


class RemoteJob:
    """`ask` makes a request below its session's route."""

    def __init__(self, id: str, ask: Callable[[str, str], Awaitable[Any]]) -> None:
        self.id = id
        self._ask = ask
        self._route = f"/jobs/{to_segment(id)}"

    async def read(self, since: int, seconds: float | None) -> tuple[list[Output], bool]:
        wait = LONGEST_WAIT if seconds is None else min(seconds, LONGEST_WAIT)
        page = await self._ask("GET", f"{self._route}/outputs?since={since}&wait={wait:.3f}")
        return page["outputs"], page["done"]

    async def wait(self, seconds: float | None) -> Result | None:
        return await poll_result(self._ask, self._route, seconds)

    async def cancel(self) -> None:
        await self._ask("POST", f"{self._route}/cancel")


async def poll_result(
    ask: Callable[[str, str], Awaitable[Any]], route: str, seconds: float | None
) -> Result | None:
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    while True:
        left = max(deadline - time.monotonic(), 0)
        about = await ask("GET", f"{route}?wait={min(left, LONGEST_WAIT):.3f}")
        if about["done"]:
            return result_from_dict(about["result"])
        if left <= LONGEST_WAIT:
            return None
