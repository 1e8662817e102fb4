"""One sandbox, for a command that needs no stock."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..config import Options
from ..sync import Pool, Session


@contextmanager
def single_session(options: Options) -> Iterator[Session]:
    """A session whose sandbox is the only one started, unless a failure calls for another.

    Nothing is preloaded unless `options` asks: with no stock, the user would wait for it.
    """
    defaults: Options = {"preload": (), "idle_timeout": None}
    # With warm=0, opening would start a sandbox only to prove that it can, and discard it.
    with Pool(**defaults | options | {"warm": 1}) as pool:
        pool._core._stock.warm = 0
        with pool.lease() as session:
            yield session
