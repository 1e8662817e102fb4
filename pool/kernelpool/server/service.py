"""What the frontends share: the pool, the tenants, and whether the service can serve."""

from __future__ import annotations

import asyncio
import re
import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from ..config import is_bucket
from ..errors import needs_s3
from ..pool import LocalPool
from .accounting import Accounting
from .frontend import Answers
from .signing import Signer
from .tenant_settings import TenantSettings, Token, read_tenants
from .tenants import Tenants
from .tls import Tls

if TYPE_CHECKING:
    from .replicas import Router

Tables = Mapping[str, Mapping[str, Any]]


class Service:
    """With no `tokens` and no `tenants` it makes a token, `made_token`.

    `server_names` are further allowed Hosts, and `tenants` are the [tenants.NAME] tables. With an
    `advertise_url` it is one of several `replicas`.
    """

    def __init__(
        self,
        pool: LocalPool,
        tokens: Iterable[str] = (),
        server_names: Iterable[str] = (),
        tenants: Tables | None = None,
        tls: Tls | None = None,
        public_url: str | None = None,
        session_header: str | None = None,
        advertise_url: str | None = None,
    ) -> None:
        self.pool = pool
        self.settings = pool.settings
        self.signer = Signer(pool, public_url)
        public_name = filter(None, [urlsplit(public_url or "").hostname])
        self.server_names = frozenset([*map(_check_server_name, server_names), *public_name])
        if session_header is not None and not re.fullmatch(r"[\w-]+", session_header, re.A):
            raise ValueError(f"session_header={session_header!r} must be a name like X-Chat-Id.")
        self.session_header = session_header
        self.tls = tls
        self.started = asyncio.Event()  # requests wait for it; it is also set if starting fails
        self.draining = False
        found = read_tenants(tokens, tenants or {}, pool.profiles)
        self.made_token = None if found else secrets.token_urlsafe(24)
        self.tenants = Tenants(pool, found or self._made_tenant())
        self.accounting = Accounting(pool, self.tenants)
        self.replicas = None if advertise_url is None else self._router(advertise_url)
        self.stop_listening: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(0)

    def _router(self, url: str) -> Router:
        scheme = "https" if self.tls else "http"
        address = re.fullmatch(rf"{scheme}://([\w.-]+|\[[\da-fA-F:.]+\])(:\d{{1,5}})?/?", url, re.A)
        if (
            not address
            or address[1] in ("0.0.0.0", "[::]")
            or int((address[2] or ":1")[1:]) > 65535
        ):
            raise ValueError(
                f"advertise_url={url!r} must be like {scheme}://10.0.0.5:8000: this one replica's "
                "address as the others reach it, with https if it has tls_cert and http if not."
            )
        if not is_bucket(self.settings.store):
            raise ValueError("advertise_url is for replicas, which need store=s3://BUCKET/PREFIX.")
        if self.made_token:
            raise ValueError("Replicas must all know the same tokens. Give token, or tenants.")
        with needs_s3():
            from .replicas import Router
        return Router(self, url.rstrip("/"))

    async def ask_others(self, request: HTTPConnection, query: str | None = None) -> Answers:
        """For a list: what each other replica gives for a GET of this path, with this query or the
        request's own. A replica that is asked so gets no answers here."""
        return await self.replicas.ask_others(request, query) if self.replicas else Answers([])

    def is_asked(self, request: HTTPConnection) -> bool:
        """Whether the request is another replica's `ask_others`."""
        return bool(self.replicas and self.replicas.is_asked(request))

    async def reload(self, tokens: Iterable[str], tenants: Tables) -> None:
        """Replace the tokens and tenants, all at once or not at all."""
        found = await asyncio.to_thread(read_tenants, tokens, tenants, self.pool.profiles)
        await self.tenants.update(found or self._made_tenant())
        if found:
            self.made_token = None

    def _made_tenant(self) -> dict[str, TenantSettings]:
        if not self.made_token:
            raise ValueError(
                "The settings have no token and no tenant. To lock a tenant out, give it "
                "tokens = []."
            )
        # Its id cannot come from the token, which is another after each restart.
        return {"local": TenantSettings(tokens=(Token.parse(self.made_token),))}


def _check_server_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+", name, re.A):
        raise ValueError(
            f"server_names: {name!r} must be a host's name with no scheme or port, "
            "such as sandbox.example.com."
        )
    return name.lower().removesuffix(".")
