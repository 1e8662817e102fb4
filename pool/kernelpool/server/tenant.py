"""One token's view of the pool: its own sessions, and nobody else's."""

from __future__ import annotations

import hashlib
import re
import weakref

from ..config import check_key
from ..errors import Closed
from ..pool import LocalPool
from ..session import Checkpoint, LocalSession
from .registry import Registry

_MADE_NAME = re.compile("~[0-9a-f]{16}")


def tenant_id(token: str) -> str:
    """The same after a restart, so stored sessions wake. It reaches logs and the store, so it
    must be slow to guess a token from."""
    return hashlib.pbkdf2_hmac("sha256", token.encode(), b"kernelpool tenant", 50_000)[:8].hex()


class Tenant:
    """A session's *name* is its key, or a random one if it was leased without a key.

    `session.key` is the pool's own, with this tenant's id before it: never show that to a client.
    """

    def __init__(self, id: str, pool: LocalPool) -> None:
        self.id = id
        self._pool = pool
        self._prefix = f"{id}/"
        self._unkeyed: Registry[LocalSession] = Registry()
        self._adopted: weakref.WeakSet[LocalSession] = weakref.WeakSet()  # ended ones too

    async def lease(
        self, key: str | None = None, restore: Checkpoint | None = None
    ) -> LocalSession:
        """As `LocalPool.lease`. Whoever takes a session without a key has to close it."""
        if key is not None and not restore and (session := self._unkeyed.get(self.id, key)):
            return session
        return self._adopt(await self._pool.lease(self._scoped(key), restore))

    async def find_or_lease(self, name: str) -> LocalSession:
        """The session of that name. A key's is made on first use, but a name that we made is not
        taken for a new key once its session has ended."""
        if session := await self.get(name):
            session.expiry.touch()
            return session
        if _MADE_NAME.fullmatch(name):
            raise Closed(f"The session {name} has ended. It had no key, so lease another.")
        return await self.lease(name)

    async def lease_for_one(self) -> LocalSession:
        """A session for one cell alone."""
        return self._adopt(await self._pool.lease_for_one())

    async def fork(self, session: LocalSession, key: str | None = None) -> LocalSession:
        return self._adopt(await session.fork(self._scoped(key)))

    async def get(self, name: str) -> LocalSession | None:
        """The session of that name, awake or asleep. This never creates one."""
        if session := self._unkeyed.get(self.id, name):
            return session
        session = await self._pool.get(self._prefix + check_key(name))
        # The pool may still hold a handle on a sleeping session that has expired.
        has_expired = session and session.lifecycle.asleep and await self.why_gone(name)
        return None if has_expired else session

    async def sessions(self, asleep: bool = False) -> list[LocalSession]:
        return [session for session in await self._pool.sessions(asleep) if self.owns(session)]

    async def why_gone(self, name: str) -> Closed | None:
        """How the last session of that name ended, if nobody closed it."""
        if _MADE_NAME.fullmatch(name):
            return self._pool.ending_of(name[1:])
        return await self._pool.why_gone(self._prefix + name)

    def owns(self, session: LocalSession) -> bool:
        if session.key is None:
            return session in self._adopted
        return session.key.startswith(self._prefix)

    def key_of(self, session: LocalSession) -> str | None:
        """The key as the client gave it."""
        return None if session.key is None else session.key.removeprefix(self._prefix)

    def name_of(self, session: LocalSession) -> str:
        return self.key_of(session) or f"~{session.id}"

    def _scoped(self, key: str | None) -> str | None:
        if key is not None and self._unkeyed.get(self.id, key):
            raise ValueError(f"{key!r} is the name of a live session. Use another key.")
        return None if key is None else self._prefix + check_key(key)

    def _adopt(self, session: LocalSession) -> LocalSession:
        if session.key is None:
            self._adopted.add(session)
            self._unkeyed.add(self.id, self.name_of(session), session, session)
        return session
