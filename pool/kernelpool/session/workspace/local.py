"""The workspace of a session in this process: in its sandbox, or in the store while it sleeps."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from ...config import Settings
from ...kernel import Kernel
from ...kernel.transfer import RangedTransfer, SandboxEnded, Transfer
from .files import read_into

T = TypeVar("T")


class WorkspaceOwner(Protocol):
    def in_use(self) -> AbstractContextManager[None]: ...

    async def kernel(self) -> Kernel: ...

    async def stored(self) -> RangedTransfer | None:
        """Its files in the store, if it is asleep."""

    async def files_changed(self, transfer: Transfer, *, whole: bool) -> None:
        """`whole` is False for a call that failed part of the way."""

    def why_missing(self) -> str:
        """The loss of files that no result has reported yet, if there is one."""


class LocalWorkspace:
    def __init__(self, settings: Settings, owner: WorkspaceOwner) -> None:
        self.limits = settings.limits
        self.on_bytes: Callable[[int], None] | None = None  # for a display of progress
        self._settings = settings
        self._owner = owner

    async def transfer(self, work: Callable[[RangedTransfer], Awaitable[T]]) -> T:
        with self._owner.in_use():
            try:
                with contextlib.suppress(SandboxEnded):
                    if stored := await self._owner.stored():
                        return await work(stored)
                with contextlib.suppress(SandboxEnded):
                    return await self._in_sandbox(work)
                return await self._in_sandbox(work)
            except FileNotFoundError as error:
                if not (why := self._owner.why_missing()):
                    raise
                message = f"{error.strerror} ({why})"
                raise FileNotFoundError(error.errno, message, error.filename) from None

    async def _in_sandbox(self, work: Callable[[RangedTransfer], Awaitable[T]]) -> T:
        transfer = Transfer(await self._owner.kernel(), self._settings.control_timeout)
        transfer.on_bytes, whole = self.on_bytes, False
        try:
            outcome, whole = await work(transfer), True
        finally:
            if transfer.changed:
                await self._owner.files_changed(transfer, whole=whole)
        return outcome

    async def read(self, name: str) -> bytes:
        await read_into(content := io.BytesIO(), self, name)
        return content.getvalue()
