"""Makes and checks signed download links."""

from __future__ import annotations

import hmac
import json
import math
import re
import secrets
import time
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from ..pool import LocalPool
from ..session import LocalSession
from ..wire import from_segment, to_segment
from .problems import Problem
from .tenant import Tenant

if TYPE_CHECKING:
    from ..store import Store

ROUTE = "/links"
SECRET_FILE = "links.secret"
LONGEST_SECONDS = 7 * 86_400

_PATH = re.compile(rf"{ROUTE}/([^/]+)/([^/]+)/(.+)")
_SIGNATURE = re.compile(r"([0-9a-f]{16})-([0-9]{1,12})-([0-9a-f]{32})")


class Link(NamedTuple):
    tenant: str
    session: str  # its name
    path: str
    lease: str  # so that it opens no later session of the same key
    expires: int


class Signer:
    """Its secret is the store's, or else lasts as long as the sessions do: with this process."""

    def __init__(self, pool: LocalPool, public_url: str | None) -> None:
        self.public_url = None if public_url is None else _check_url(public_url)
        self._pool = pool
        self._secret = None if pool.settings.store else secrets.token_bytes(32)

    async def url(
        self,
        request: HTTPConnection,
        tenant: Tenant,
        session: LocalSession,
        path: str,
        seconds: float,
    ) -> str:
        expires = math.ceil(time.time() + seconds)
        link = Link(tenant.id, tenant.name_of(session), path, session.id, expires)
        base = self.public_url or f"{request.scope['scheme']}://{request.headers['host']}"
        steps = "/".join(map(to_segment, (link.tenant, link.session, *path.split("/"))))
        return f"{base}{ROUTE}/{steps}?signature={link.lease}-{expires}-{await self._sign(link)}"

    async def check(self, request: HTTPConnection) -> Link:
        path = _PATH.fullmatch(request.scope["raw_path"].decode("latin-1"))
        signature = _SIGNATURE.fullmatch(request.query_params.get("signature", ""))
        if path and signature:
            tenant, session, name = map(from_segment, path.groups())
            link = Link(tenant, session, name, signature[1], int(signature[2]))
            if hmac.compare_digest(await self._sign(link), signature[3]):
                if time.time() >= link.expires:
                    raise Problem(410, "This link has expired. Ask for a new one.", "expired")
                return link
        raise Problem(
            403, "This link is not valid. It may have been cut short or changed. Ask for a new one."
        )

    async def _sign(self, link: Link) -> str:
        return hmac.new(await self.secret(), json.dumps(link).encode(), "sha256").hexdigest()[:32]

    async def secret(self) -> bytes:
        if not self._secret:
            await self._pool.open()
            assert self._pool.store
            self._secret = await shared_secret(self._pool.store, SECRET_FILE, "ends all links")
        return self._secret


async def shared_secret(store: Store, name: str, cost_of_deleting: str) -> bytes:
    """The one that all of a store's pools have under this name."""
    secret = await store.share(name, secrets.token_bytes(32))
    if len(secret) < 32:
        raise store.error("used", f"{name} is cut short. Delete it, which {cost_of_deleting}")
    return secret


def _check_url(url: str) -> str:
    if not (
        re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./~-]*)?", url, re.A) and urlsplit(url).hostname
    ):
        raise ValueError(f"public_url={url!r} must be like https://sandbox.example.com.")
    return url.rstrip("/")
