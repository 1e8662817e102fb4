"""What the frontends share: the pool, the tenants, and whether the service is stopping."""

from __future__ import annotations

import hashlib
import hmac
import re
import secrets
from collections.abc import Iterable

from ..pool import LocalPool
from ..session import LocalSession
from .tenant import Tenant, tenant_id

SHORTEST_TOKEN = 8


class Service:
    """With no `tokens` it makes one, `made_token`. `server_names` are further allowed Hosts."""

    def __init__(
        self, pool: LocalPool, tokens: Iterable[str] = (), server_names: Iterable[str] = ()
    ) -> None:
        self.pool = pool
        self.settings = pool.settings
        self.server_names = frozenset(map(_check_server_name, server_names))
        self.draining = False
        ids = {token: tenant_id(token) for token in map(_check_token, tokens)}
        self.made_token = None if ids else secrets.token_urlsafe(24)
        if self.made_token:
            # Its id cannot come from the token, which is another after each restart.
            ids = {self.made_token: "local"}
        self.tenants = [Tenant(id, pool) for id in ids.values()]
        self._digests = [_digest(token) for token in ids]

    def tenant_for(self, token: str) -> Tenant | None:
        """The time that this takes tells neither a token's bytes, its length, nor its place."""
        offered, found = _digest(token), None
        for digest, tenant in zip(self._digests, self.tenants, strict=True):
            if hmac.compare_digest(digest, offered):
                found = tenant
        return found

    def owner_of(self, session: LocalSession) -> Tenant | None:
        return next((tenant for tenant in self.tenants if tenant.owns(session)), None)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()


def _check_token(token: str) -> str:
    if len(token) < SHORTEST_TOKEN or not re.fullmatch("[!-~]+", token):
        raise ValueError(
            f"A token is {SHORTEST_TOKEN} or more ASCII characters with no spaces. "
            "Make one with `openssl rand -hex 24`, or give none and one is made."
        )
    return token


def _check_server_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+", name, re.A):
        raise ValueError(
            f"server_names: {name!r} must be a host's name with no scheme or port, "
            "such as sandbox.example.com."
        )
    return name.lower().removesuffix(".")
