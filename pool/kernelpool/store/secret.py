"""A random value that every service on a store shares, to sign download links with."""

from __future__ import annotations

import contextlib
import os
import secrets
import tempfile

from ..session.recovery.checkpoint import PARTIAL_PREFIX
from .record import ANSWER_SECONDS, Store


async def read(store: Store) -> bytes:
    """The first to ask makes it."""
    path = store.folder.path / "links.secret"

    def job() -> bytes:
        if not path.exists():
            with tempfile.NamedTemporaryFile(dir=path.parent, prefix=PARTIAL_PREFIX) as file:
                file.write(secrets.token_bytes(32))
                file.flush()
                os.fsync(file.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(file.name, path)
        if len(secret := path.read_bytes()) < 32:
            raise OSError(0, f"{path.name} is cut short. Delete it, which ends all links")
        return secret

    return await store.call(job, "used", ANSWER_SECONDS)
