"""Which of the service's tenants has taken over the keys of a plain token."""

from __future__ import annotations

import os
import tempfile

from ..session.recovery.checkpoint import PARTIAL_PREFIX
from .record import ANSWER_SECONDS, LIST_SECONDS, Store

_SUFFIX = ".tenant"


async def read(store: Store) -> dict[str, str]:
    """The tenant's name, by the token's id."""

    def job() -> dict[str, str]:
        files = (file for file in store.folder.path.iterdir() if file.suffix == _SUFFIX)
        return {file.stem: file.read_text("ascii").strip() for file in files}

    return await store.call(job, "read", LIST_SECONDS)


async def record(store: Store, token_id: str, tenant: str) -> None:
    def job() -> None:
        # Replicas may write the same one at once, so each has a partial file of its own.
        descriptor, partial = tempfile.mkstemp(dir=store.folder.path, prefix=PARTIAL_PREFIX)
        with open(descriptor, "w", encoding="ascii") as file:
            print(tenant, file=file, flush=True)
            os.fsync(descriptor)
        os.replace(partial, store.folder.path / f"{token_id}{_SUFFIX}")

    await store.call(job, "written", ANSWER_SECONDS)
