"""Whose each token is. This can change while the service runs."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
from collections.abc import Callable, Iterator, Mapping

from ..groups import Group
from ..pool import LocalPool
from ..session import LocalSession
from .tenant import Tenant
from .tenant_settings import TenantSettings, Token, digest_of, tenant_id

_ADOPTED = ".tenant"  # after a plain token's id: the store's file that names its tenant


class Tenants:
    """Iterating gives the current ones. A Tenant stays the same object over reloads."""

    def __init__(self, pool: LocalPool, settings: Mapping[str, TenantSettings]) -> None:
        self._pool = pool
        self._current: dict[str, Tenant] = {}
        self._known: dict[str, Tenant] = {}  # removed ones too: their sessions may still live
        self._by_prefix: dict[str, Tenant] = {}
        self._adoptions: dict[str, str] = {}  # by a plain token's id, the tenant that has its keys
        self._adopted: set[tuple[str, bytes]] = set()  # tenants' tokens that have been looked at
        self._lock = asyncio.Lock()
        self._watchers: dict[Callable[[], object], tuple[Tenant, bytes]] = {}
        self._apply(settings)

    def __iter__(self) -> Iterator[Tenant]:
        return iter(self._current.values())

    def get(self, id: str) -> Tenant | None:
        return self._current.get(id)

    def owner_of(self, session: LocalSession) -> Tenant | None:
        if session.key is None:
            return self._known.get(session.group.name)
        return self._by_prefix.get(session.key.partition("/")[0])

    def _group_of(self, key: str) -> Group | None:
        tenant = self._by_prefix.get(key.partition("/")[0])
        return tenant.group if tenant else None

    async def authenticate(self, token: str) -> Tenant | None:
        """The time that a refusal takes tells neither a token's bytes nor its length."""
        offered, found = digest_of(token), None
        for tenant in self:
            for each in tenant.settings.tokens:
                if hmac.compare_digest(each.digest, offered):
                    found = tenant
        if found and not found.settings.is_plain and (found.id, offered) not in self._adopted:
            # It was given as a hash, so only now can we tell what it stored as a plain token.
            await self._pool.open()
            async with self._lock:
                await self._adopt(found.id, Token(offered, token), self._settings())
                self._share_out()
            return await self.authenticate(token)  # a reload may have come meanwhile
        return found

    @contextlib.contextmanager
    def on_revoked(self, tenant: Tenant, token: str, call: Callable[[], object]) -> Iterator[None]:
        """Within the block, `call` is called if a reload takes the token from the tenant."""
        self._watchers[call] = (tenant, digest_of(token))
        try:
            yield
        finally:
            del self._watchers[call]

    async def open(self) -> None:
        """Once the pool is open."""
        await self.update(self._settings())

    async def update(self, settings: Mapping[str, TenantSettings]) -> None:
        """If the store cannot record an adoption this raises, and the old tokens stay."""
        named = {id: each for id, each in settings.items() if not each.is_plain}
        async with self._lock:
            if named and self._pool.store:  # other replicas record theirs there too
                for file, name in (await self._pool.store.shared(_ADOPTED)).items():
                    self._adoptions[file.removesuffix(_ADOPTED)] = name.decode("ascii").strip()
            for id, each in named.items():
                for token in each.tokens:
                    await self._adopt(id, token, settings)
            self._apply(settings)

    async def _adopt(self, name: str, token: Token, settings: Mapping[str, TenantSettings]) -> None:
        """Give the tenant what was stored under this token when it was a plain one, for good."""
        if token.text is None or (name, token.digest) in self._adopted:
            return
        former = await asyncio.to_thread(tenant_id, token.text)
        # A token that moves on to another tenant does not take those sessions along.
        if self._adoptions.get(former) not in settings:
            if self._pool.store:
                await self._pool.store.share(former + _ADOPTED, f"{name}\n".encode(), replace=True)
            self._adoptions[former] = name
        self._adopted.add((name, token.digest))

    def _settings(self) -> dict[str, TenantSettings]:
        return {tenant.id: tenant.settings for tenant in self}

    def _apply(self, settings: Mapping[str, TenantSettings]) -> None:
        for id, each in settings.items():
            self._known.setdefault(id, Tenant(id, self._pool)).configure(each)
        self._current = {id: self._known[id] for id in settings}
        self._adopted = {pair for pair in self._adopted if pair[0] in settings}
        self._share_out()
        for call, (tenant, digest) in list(self._watchers.items()):
            tokens = settings[tenant.id].tokens if tenant.id in settings else ()
            if digest not in (token.digest for token in tokens):
                call()

    def _share_out(self) -> None:
        """A token that is a plain one again has its own sessions back."""
        for tenant in self._known.values():
            tenant.adopted_ids = sorted(
                former
                for former, name in self._adoptions.items()
                if name == tenant.id and former not in self._current
            )
        self._by_prefix = self._known | {id: each for each in self for id in each.adopted_ids}
        self._pool.set_groups([tenant.group for tenant in self], self._group_of)
