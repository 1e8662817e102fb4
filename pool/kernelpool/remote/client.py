"""What `connect` and `connect_async` return."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from ..api.pool import AsyncPoolBase
from ..config import HostPath
from ..sync.base import PoolBase
from .pool import ServicePool


class RemotePool(PoolBase):
    """The pool of a `kernelpool serve`. It connects as it is made, and is thread-safe."""

    def __init__(
        self, url: str | None = None, *, token: str | None = None, ca: HostPath | None = None
    ) -> None:
        super().__init__(ServicePool(url, token, ca))


class AsyncRemotePool(AsyncPoolBase):
    """The pool of a `kernelpool serve`, for asyncio. It connects when awaited, entered or used."""

    def __init__(
        self, url: str | None = None, *, token: str | None = None, ca: HostPath | None = None
    ) -> None:
        super().__init__(ServicePool(url, token, ca))

    def __await__(self) -> Generator[Any, None, AsyncRemotePool]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> AsyncRemotePool:
        try:
            return await super().__aenter__()
        except Exception:
            await self.close()  # there will be no exit to do it
            raise
