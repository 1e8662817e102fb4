"""The workspace of a session in this process: the files in whichever sandbox it has."""

from __future__ import annotations

import io
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import TypeVar

from ...config import Settings
from ...kernel import Kernel
from ...kernel.transfer import FileTransfer, SandboxEnded, Transfer
from .files import read_into

T = TypeVar("T")


class SandboxWorkspace:
    def __init__(
        self,
        settings: Settings,
        in_use: Callable[[], AbstractContextManager[None]],
        kernel: Callable[[], Awaitable[Kernel]],
    ) -> None:
        self.capacity = settings.limits.workspace
        self._settings = settings
        self._in_use = in_use
        self._kernel = kernel

    async def transfer(self, work: Callable[[FileTransfer], Awaitable[T]]) -> T:
        with self._in_use():
            try:
                return await work(Transfer(await self._kernel(), self._settings.control_timeout))
            except SandboxEnded:
                return await work(Transfer(await self._kernel(), self._settings.control_timeout))

    async def read(self, name: str) -> bytes:
        await read_into(content := io.BytesIO(), self, name)
        return content.getvalue()
