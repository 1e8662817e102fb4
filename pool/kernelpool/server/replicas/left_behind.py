"""The sessions that sleep in the store although their clients take them for running."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping

from ...store import Store
from ...store.bucket.members import Members

_FRESH_SECONDS = 300
_OF_A_FRONTEND = "kernelpool."  # begins the name of the metadata that it keeps with a session


class LeftBehind:
    """Finding them reads every key. They arise as a replica stops, so it is done only after that,
    or after a while. Some may have woken or ended since."""

    def __init__(self, store: Store, members: Members) -> None:
        self._store, self._members = store, members
        self._reading = asyncio.Lock()
        self._found: dict[str, Mapping[str, str]] = {}
        self._found_for: object = None

    async def with_metadata(self, name: str) -> dict[str, Mapping[str, str]]:
        """The metadata of those that have such an entry, by the pool's key."""
        async with self._reading:
            members = self._members
            replicas = {id: bool(each.address) for id, each in members.others.items()}
            state = (members.id, replicas, time.monotonic() // _FRESH_SECONDS)
            if state != self._found_for:
                self._found = {
                    key: metadata
                    for key, lease in (await self._store.sleeping()).items()
                    if (metadata := lease.arguments.metadata)
                    if any(each.startswith(_OF_A_FRONTEND) for each in metadata)
                }
                self._found_for = state
        return {key: metadata for key, metadata in self._found.items() if name in metadata}
