"""One tenant's view of the pool: its own sessions, and nobody else's."""

from __future__ import annotations

import asyncio
import re
from typing import Any

from ..config import check_key
from ..errors import Closed, LimitExceeded
from ..groups import Group
from ..pool import LocalPool
from ..session import Checkpoint, LocalSession
from .registry import Registry
from .tenant_settings import TenantSettings

MADE_NAME = re.compile("~[0-9a-f]{16}")


class Tenant:
    """A session's *name* is its key, or a random one if it was leased without a key.

    `session.key` is the pool's own, with this tenant's id or an adopted one before it: never show
    that to a client.
    """

    settings: TenantSettings

    def __init__(self, id: str, pool: LocalPool) -> None:
        self.id = id  # the operator's name for it, or else derived from its plain token
        self.group = Group(id)
        self.adopted_ids: list[str] = []  # of the plain tokens whose sessions it has taken over
        self._pool = pool
        self._unkeyed: Registry[LocalSession] = Registry()

    def configure(self, settings: TenantSettings) -> None:
        self.settings = settings
        self.group.max_sessions = settings.max_sessions
        self.group.max_timeout = settings.max_timeout
        self.group.profiles = settings.profiles

    @property
    def max_timeout(self) -> float | None:
        return self.settings.max_timeout

    def check_timeout(self, asked: float | None) -> None:
        if asked is not None and self.cap_timeout(asked) < asked:
            raise LimitExceeded(
                f"timeout={asked:g} is over the {self.max_timeout:g} s that the tenant {self.id!r} "
                "may ask for. Ask for less, or have the operator raise its max_timeout."
            )

    def cap_timeout(self, seconds: float) -> float:
        return self.group.cap_timeout(seconds)

    async def lease(
        self, key: str | None = None, restore: Checkpoint | None = None, **options: Any
    ) -> LocalSession:
        """As `LocalPool.lease`. Whoever takes a session without a key has to close it."""
        if key is not None and not restore and (session := self._unkeyed.get(self.id, key)):
            if arguments := options.get("arguments"):
                arguments.check_agrees(session.arguments)
            return session
        scoped = await self._scoped(key)
        return self._keep(await self._pool.lease(scoped, restore, group=self.group, **options))

    async def find_or_lease(self, name: str, **options: Any) -> LocalSession:
        """The session of that name. A key's is made on first use, but a name that we made is not
        taken for a new key once its session has ended."""
        if session := await self.get(name):
            session.expiry.touch()
            return session
        if MADE_NAME.fullmatch(name):
            raise Closed(f"The session {name} has ended. It had no key, so lease another.")
        return await self.lease(name, **options)

    async def lease_for_one(self) -> LocalSession:
        """A session for one cell alone."""
        return self._keep(await self._pool.lease_for_one(self.group))

    async def fork(self, session: LocalSession, key: str | None = None) -> LocalSession:
        return self._keep(await session.fork(await self._scoped(key)))

    async def get(self, name: str) -> LocalSession | None:
        """The session of that name, awake or asleep. This never creates one."""
        if session := self._unkeyed.get(self.id, name):
            return session
        own, *adopted = self.pool_keys(check_key(name))
        if session := await self._get(own):
            return session
        return next(filter(None, await asyncio.gather(*map(self._get, adopted))), None)

    async def _get(self, key: str) -> LocalSession | None:
        session = await self._pool.get(key)
        # The pool may still hold a handle on a sleeping session that has expired.
        has_expired = session and session.lifecycle.asleep and await self._pool.why_gone(key)
        return None if has_expired else session

    async def sessions(self, asleep: bool = False) -> list[LocalSession]:
        return [session for session in await self._pool.sessions(asleep) if self.owns(session)]

    async def why_gone(self, name: str) -> Closed | None:
        """How the last session of that name ended, if nobody closed it."""
        if MADE_NAME.fullmatch(name):
            return self._pool.ending_of(name[1:])
        endings = await asyncio.gather(*map(self._pool.why_gone, self.pool_keys(name)))
        return next(filter(None, endings), None)

    def owns(self, session: LocalSession) -> bool:
        if session.key is None:
            return session.group is self.group
        return session.key.partition("/")[0] in (self.id, *self.adopted_ids)

    def key_of(self, session: LocalSession) -> str | None:
        """The key as the client gave it."""
        return None if session.key is None else session.key.partition("/")[2]

    def name_of(self, session: LocalSession) -> str:
        return self.key_of(session) or f"~{session.id}"

    def pool_keys(self, key: str) -> list[str]:
        return [f"{id}/{key}" for id in (self.id, *self.adopted_ids)]

    async def _scoped(self, key: str | None) -> str | None:
        """The pool's key for a lease. Where an adopted session has expired, the next takes its
        place, so that its first result says what was lost."""
        if key is None:
            return None
        if self._unkeyed.get(self.id, key):
            raise ValueError(f"{key!r} is the name of a live session. Use another key.")
        if MADE_NAME.fullmatch(key) and self._pool.store and self._pool.store.tag:
            raise ValueError(f"{key!r} is like the name of a session with no key. Use another key.")
        keys = self.pool_keys(check_key(key))
        if self.adopted_ids:
            if session := await self.get(key):
                return session.key
            endings = await asyncio.gather(*map(self._pool.why_gone, keys))
            keys = [each for each, ending in zip(keys, endings, strict=True) if ending] or keys
        return keys[0]

    def _keep(self, session: LocalSession) -> LocalSession:
        if session.key is None:
            self._unkeyed.add(self.id, self.name_of(session), session, session)
        return session
