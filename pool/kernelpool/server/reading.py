"""One file out of a sandbox, without holding all of it in memory."""

from __future__ import annotations

import errno
import os
from typing import IO

from ..kernel.paths import workspace_path
from ..kernel.transfer import Transfer
from ..session import AsyncSession


async def read_into(
    sink: IO[bytes], session: AsyncSession, path: str, most: int | None = None
) -> int:
    """Copy the file, or its first `most` bytes, and return its whole size."""
    name = workspace_path(path)

    async def fetch(transfer: Transfer) -> int:
        entries, _ = await transfer.list(name, deep=False)
        if len(entries) != 1 or entries[0].path:
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), name or ".")
        size = entries[0].size
        wanted = entries[0]._replace(path=name, size=min(size, most or size))
        session.files._check_size(name, wanted.size)
        sink.truncate(sink.seek(0))  # this may be a second try, with the next sandbox
        await transfer.fetch([wanted], lambda *chunk: sink.write(chunk[2]))
        return size

    return await session.files._transfer(fetch)
