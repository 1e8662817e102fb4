"""A background command in a service."""

from __future__ import annotations

import asyncio
import base64
from collections.abc import Awaitable, Callable
from typing import Any

from ..arguments import CommandArguments
from ..limits import MIB
from ..result import Output, Result
from ..wire import LONGEST_WAIT
from .job import poll_result

_PIECE = 4 * MIB


def command_body(command: CommandArguments) -> dict[str, object]:
    body = {name: getattr(command, name) for name in ("command", "cwd", "env", "timeout")}
    if command.stdin is not None:
        body["stdin_base64"] = base64.b64encode(command.input).decode()
    return body


class RemoteProcess:
    """`ask` makes a request below its session's route."""

    def __init__(self, about: dict[str, Any], ask: Callable[..., Awaitable[Any]]) -> None:
        self.id: str = about["id"]
        self.pid: int = about["pid"]
        self.command: str = about["command"]
        self._ask = ask
        self._route = f"/processes/{self.id}"
        self._writing = asyncio.Lock()

    async def write(self, data: bytes) -> None:
        async with self._writing:
            for at in range(0, len(data) or 1, _PIECE):
                await self._ask("POST", f"{self._route}/stdin", content=data[at : at + _PIECE])

    async def close_stdin(self) -> None:
        async with self._writing:
            await self._ask("POST", f"{self._route}/stdin?close=true", content=b"")

    async def read(self, since: int) -> tuple[list[Output], int, bool]:
        page = await self._ask("GET", f"{self._route}/outputs?since={since}&wait={LONGEST_WAIT}")
        return page["outputs"], page["next"], not page["done"]

    async def wait(self, seconds: float | None) -> Result | None:
        return await poll_result(self._ask, self._route, seconds)

    async def kill(self, signal: int) -> None:
        await self._ask("POST", f"{self._route}/kill", body={"signal": signal})
