"""What the operator says about tokens and tenants, checked whole before any of it applies."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ..config import check_seconds, names
from ..limits import whole_number
from ..wire import HASH_PREFIX

SHORTEST_TOKEN = 8


def digest_of(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()


def tenant_id(token: str) -> str:
    """A plain token's. The same after a restart, so stored sessions wake. It reaches logs and the
    store, so it must be slow to guess a token from."""
    return hashlib.pbkdf2_hmac("sha256", token.encode(), b"kernelpool tenant", 50_000)[:8].hex()


@dataclass(frozen=True)
class Token:
    digest: bytes = field(repr=False)
    text: str | None = field(repr=False)  # unknown if it was given as a hash

    @classmethod
    def parse(cls, given: str) -> Token:
        if given.startswith(HASH_PREFIX):
            if not re.fullmatch("[0-9a-fA-F]{64}", digits := given.removeprefix(HASH_PREFIX)):
                raise ValueError(
                    f"A token's hash is {HASH_PREFIX} and 64 hex digits, "
                    "which `printf %s TOKEN | sha256sum` prints."
                )
            return cls(bytes.fromhex(digits), None)
        if len(given) < SHORTEST_TOKEN or not re.fullmatch("[!-~]+", given):
            raise ValueError(
                f"A token is {SHORTEST_TOKEN} or more ASCII characters with no spaces. "
                "Make one with `openssl rand -hex 24`."
            )
        return cls(digest_of(given), given)


@dataclass(frozen=True, kw_only=True)
class TenantSettings:
    """The keys of a [tenants.NAME] table. A plain token has the defaults, and every profile."""

    tokens: tuple[Token, ...]
    max_sessions: int | None = None
    max_timeout: float | None = None
    profiles: tuple[str, ...] | None = None  # None, for a plain token alone, is all of them
    operator: bool = False

    @property
    def is_plain(self) -> bool:
        return self.profiles is None

    @property
    def sees_pool(self) -> bool:
        """Whether it may read the counts and times of the whole pool."""
        return self.is_plain or self.operator


def read_tenants(
    tokens: Iterable[str], tables: Mapping[str, Mapping[str, Any]], profiles: Collection[str]
) -> dict[str, TenantSettings]:
    """By id. `profiles` are the pool's. Each plain token takes some milliseconds."""
    found = {}
    for token in map(Token.parse, tokens):
        if token.text is None:
            raise ValueError(
                "token: a hash needs a tenant, whose name its sessions are stored under. "
                "Move it to `tokens` under [tenants.NAME], which keeps its sessions."
            )
        found[tenant_id(token.text)] = TenantSettings(tokens=(token,))
    for name, table in tables.items():
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}", name):
            raise ValueError(
                f"tenants: {name!r:.80} must be a name of up to 63 letters, digits, '_', '.' and "
                "'-', which starts with a letter or a digit."
            )
        if name in found:
            raise ValueError(f"tenants.{name} has the id of a plain token. Remove that token.")
        try:
            found[name] = _read_table(table, profiles)
        except ValueError as error:
            raise ValueError(f"tenants.{name}: {error}") from None
    holders: dict[bytes, str] = {}
    for id, settings in found.items():
        where = "token" if settings.is_plain else f"tenants.{id}"
        for token in settings.tokens:
            if (first := holders.setdefault(token.digest, where)) != where:
                raise ValueError(f"{first} and {where} have the same token. Keep it in one.")
    return found


def _read_table(table: Mapping[str, Any], profiles: Collection[str]) -> TenantSettings:
    keys = [each.name for each in fields(TenantSettings)]
    if unknown := [key for key in table if key not in keys]:
        raise ValueError(
            f"{unknown[0]!r} is not one of {', '.join(keys)}. "
            "The service's own settings go above the first table."
        )
    tokens = table.get("tokens")
    if not (isinstance(tokens, list | tuple) and all(isinstance(each, str) for each in tokens)):
        raise ValueError('tokens must be a list of texts, as in tokens = ["TOKEN"].')
    allowed = names("profiles", table.get("profiles", ()))
    if unknown := [name for name in allowed if name not in profiles]:
        raise ValueError(
            f"profiles: the service has no profile {unknown[0]!r}. A new one needs a restart."
        )
    if not isinstance(operator := table.get("operator", False), bool):
        raise ValueError("operator must be true or false.")
    sessions, seconds = table.get("max_sessions"), table.get("max_timeout")
    return TenantSettings(
        tokens=tuple(map(Token.parse, tokens)),
        max_sessions=None if sessions is None else whole_number("max_sessions", sessions, 1),
        max_timeout=None if seconds is None else check_seconds("max_timeout", seconds),
        profiles=allowed,
        operator=operator,
    )
