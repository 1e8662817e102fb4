"""Pool."""

from __future__ import annotations

from typing import Any

from ..api import AsyncPool
from ..config import Settings, arguments_of, with_arguments
from ..pool import LocalPool
from ..records import Stats
from .base import PoolBase
from .portal import documented_as


@with_arguments
@documented_as(AsyncPool)
class Pool(PoolBase):
    """A pool of warm sandboxes. It is thread-safe, and works inside a running event loop.

    It opens as it is made and waits for its first sandbox, so a bad set-up fails at once. It
    belongs to the process that opened it: in a forked child, its calls raise `Closed`.
    """

    _core: LocalPool

    @arguments_of(Settings)
    def __init__(self, **options: Any) -> None:
        super().__init__(LocalPool(**options))

    def wait(self) -> None:
        self._portal.call(self._core.wait)

    def stats(self) -> Stats:
        return super().stats() if self._portal.usable else self._core.stats_now()


def local_pool(pool: Pool) -> LocalPool:
    """For our own commands."""
    return pool._core  # noqa: SLF001 - a public name would be part of the API
