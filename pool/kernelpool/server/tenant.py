"""One token's view of the pool: its own sessions, and nobody else's."""

from __future__ import annotations

import hashlib
import re
import secrets
import weakref

from ..config import check_key
from ..errors import Closed
from ..pool import AsyncPool
from ..session import AsyncSession, Checkpoint

_MADE_NAME = re.compile("~[0-9a-f]{16}")


def tenant_id(token: str) -> str:
    """The same after a restart, so stored sessions wake. It reaches logs and the store, so it
    must be slow to guess a token from."""
    return hashlib.pbkdf2_hmac("sha256", token.encode(), b"kernelpool tenant", 50_000)[:8].hex()


class Tenant:
    """A session's *name* is its key, or a random one if it was leased without a key.

    `session.key` is the pool's own, with this tenant's id before it: never show that to a client.
    """

    def __init__(self, id: str, pool: AsyncPool) -> None:
        self.id = id
        self._pool = pool
        self._prefix = f"{id}/"
        self._unkeyed: weakref.WeakValueDictionary[str, AsyncSession]
        self._unkeyed = weakref.WeakValueDictionary()
        self._names: weakref.WeakKeyDictionary[AsyncSession, str] = weakref.WeakKeyDictionary()

    async def lease(
        self, key: str | None = None, restore: Checkpoint | None = None
    ) -> AsyncSession:
        """As `AsyncPool.lease`. Whoever takes a session without a key has to close it."""
        if key is not None and not restore and (session := self._live_unkeyed(key)):
            return session
        return self._adopt(await self._pool._lease(self._scoped(key), restore))

    async def reach(self, name: str) -> AsyncSession:
        """The session of that name. A key's is made on first use, but a name that we made is not
        taken for a new key once its session has ended."""
        if _MADE_NAME.fullmatch(name) and not await self.get(name):
            raise Closed(f"The session {name} has ended. It had no key, so lease another.")
        return await self.lease(name)

    async def lease_for_one(self, code: str, timeout: float | None) -> AsyncSession:
        """A session for this cell alone, once its arguments have been checked."""
        return self._adopt(await self._pool._lease_for_one(code, timeout, None))

    async def fork(self, session: AsyncSession, key: str | None = None) -> AsyncSession:
        return self._adopt(await session._fork(self._scoped(key)))

    async def get(self, name: str) -> AsyncSession | None:
        """The session of that name, awake or asleep. This never creates one."""
        return self._live_unkeyed(name) or await self._pool._get(self._prefix + check_key(name))

    async def sessions(self) -> list[AsyncSession]:
        return [session for session in await self._pool.sessions() if self.owns(session)]

    def owns(self, session: AsyncSession) -> bool:
        if session.key is None:
            return session in self._names
        return session.key.startswith(self._prefix)

    def key_of(self, session: AsyncSession) -> str | None:
        """The key as the client gave it."""
        return None if session.key is None else session.key.removeprefix(self._prefix)

    def name_of(self, session: AsyncSession) -> str:
        return self.key_of(session) or self._names[session]

    def _scoped(self, key: str | None) -> str | None:
        if key is not None and self._live_unkeyed(key):
            raise ValueError(f"{key!r} is the name of a live session. Use another key.")
        return None if key is None else self._prefix + check_key(key)

    def _live_unkeyed(self, name: str) -> AsyncSession | None:
        session = self._unkeyed.get(name)
        return session if session and not session._closed else None

    def _adopt(self, session: AsyncSession) -> AsyncSession:
        if session.key is None:
            self._names[session] = name = f"~{secrets.token_hex(8)}"
            self._unkeyed[name] = session
        return session
