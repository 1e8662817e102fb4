"""Making and finding a tenant's sandboxes, and the token that opens only one of them."""

from __future__ import annotations

import hmac
import re
import secrets
import weakref
from collections.abc import Mapping
from typing import Annotated

from pydantic import StringConstraints, ValidationError
from starlette.requests import HTTPConnection, Request

from ...arguments import LeaseArguments
from ...errors import LimitExceeded
from ...limits import format_size, parse_size
from ...session import Checkpoint, LocalSession
from ...session.recovery.checkpoint import state_of
from ..frontend import tenant_of
from ..problems import Problem
from ..service import Service
from ..tenant import Tenant
from ..tenant_settings import digest_of
from . import signatures
from .sandbox import FACTS, Facts, Sandbox

ID_HEADER = "e2b-sandbox-id"
_SIGNED_ID = "kernelpool.e2b_sandbox"
KEY_HEADER = "x-api-key"
SANDBOX_PATHS = (
    "/execute",
    "/contexts",
    "/files",
    "/health",
    "/filesystem.Filesystem",
    "/process.Process",
)
_ID = re.compile("e2b[0-9a-f]{32}")
_ENDED = "It was killed, timed out, or was idle for too long"

Text = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]
Variables = dict[Annotated[str, StringConstraints(pattern=r"^[^=\x00]+$")], Text]


class Sandboxes:
    def __init__(self, service: Service) -> None:
        self.service = service
        # Its timer keeps each one that runs or is held. The others are in the store.
        self._known = weakref.WeakValueDictionary[str | None, Sandbox]()  # by the pool's key

    async def create(
        self,
        tenant: Tenant,
        facts: Facts,
        profile: str | None,
        env: Mapping[str, str],
        metadata: Mapping[str, str],
        restore: Checkpoint | None = None,
    ) -> Sandbox:
        entry = {FACTS: facts.model_dump_json(exclude_defaults=True)}
        arguments = LeaseArguments(profile, env, {**metadata, **entry})
        session = await tenant.lease(f"e2b{secrets.token_hex(16)}", restore, arguments=arguments)
        sandbox = self._add(session, facts)
        sandbox.run_for(facts.timeout)
        return sandbox

    def _add(self, session: LocalSession, facts: Facts) -> Sandbox:
        sandbox = Sandbox(self.service.tenants, session, facts, self.service.pool, self._check_room)
        self._known[session.key] = sandbox
        return sandbox

    def _known_as(self, tenant: Tenant, id: str) -> Sandbox | None:
        found = map(self._known.get, tenant.pool_keys(id))
        return next((sandbox for sandbox in found if sandbox and sandbox.tenant is tenant), None)

    def _of(self, tenant: Tenant, session: LocalSession) -> Sandbox | None:
        """One that this process has not run is paused."""
        id = tenant.name_of(session)
        if (known := self._known_as(tenant, id)) and (known.held or known.session is session):
            return known
        try:
            facts = Facts.model_validate_json(session.metadata[FACTS])
        except (KeyError, ValidationError):  # a session of another frontend
            return None
        return self._add(session, facts) if _ID.fullmatch(id) else None

    async def get(self, tenant: Tenant, id: str) -> Sandbox | None:
        """A sandbox or a snapshot."""
        if (known := self._known_as(tenant, id)) and known.held:
            return known
        session = await tenant.get(id) if _ID.fullmatch(id) else None
        return self._of(tenant, session) if session else None

    async def of(self, tenant: Tenant, *, stored: bool) -> list[Sandbox]:
        """Sandboxes and snapshots, the oldest first. Without `stored`, some paused ones lack."""
        sessions = await tenant.sessions(asleep=True) if stored else []
        found = {self._of(tenant, session) for session in sessions}
        found.update(s for s in self._known.values() if s.held or not s.paused)
        own = (s for s in found if s and s.tenant is tenant and not s.has_ended)
        return sorted(own, key=lambda sandbox: sandbox.facts.started)

    async def snapshots(self, tenant: Tenant) -> list[Sandbox]:
        return [s for s in await self.of(tenant, stored=True) if s.facts.snapshot_of and s.paused]

    async def snapshot(self, tenant: Tenant, id_or_name: str) -> Sandbox | None:
        if (found := await self.get(tenant, id_or_name)) and found.facts.snapshot_of:
            return found
        snapshots = reversed(await self.snapshots(tenant))
        return next((s for s in snapshots if s.facts.snapshot_name == id_or_name), None)

    def _check_room(self, another: Checkpoint) -> None:
        states = [state_of(held) for held in (another, *(s.held for s in self._known.values()))]
        room = parse_size("store_size", self.service.settings.store_size)
        if sum(state.size for state in states if state) > room:
            raise LimitExceeded(
                f"Paused sandboxes and snapshots may hold {format_size(room)} in all. "
                "Kill or delete some, or have the operator raise store_size."
            )

    async def tenant_by_access_token(self, connection: HTTPConnection) -> Tenant | None:
        if signatures.is_signed(connection):
            return await self._tenant_by_signature(connection)
        headers, found = connection.headers, None
        # The calls on contexts send only the second.
        offered = headers.get("x-access-token") or headers.get("e2b-traffic-access-token")
        if not (offered and connection.scope["path"].startswith(SANDBOX_PATHS)):
            return None
        secret, id = await self.service.signer.secret(), headers.get(ID_HEADER, "")
        for tenant in self.service.tenants:
            for token in tenant.settings.tokens:
                expected = _derive(secret, token.digest, id)
                if hmac.compare_digest(expected.encode(), offered.encode()):
                    found = tenant
        # With no store, a restart ends both the secret and the sandboxes. The SDK must hear which.
        may_be_from_before = not (found or self.service.settings.store) and _ID.fullmatch(id)
        if may_be_from_before and all(known.id != id for known in self._known.values()):
            raise Problem(410, _ENDED)
        return found

    async def _tenant_by_signature(self, connection: HTTPConnection) -> Tenant | None:
        """Such a URL names no sandbox, so each that runs is tried."""
        secret = await self.service.signer.secret()
        for sandbox in list(self._known.values()):
            if (tenant := self.service.tenants.get(sandbox.tenant.id)) and not sandbox.has_ended:
                tokens = (
                    _derive(secret, each.digest, sandbox.id) for each in tenant.settings.tokens
                )
                if any(signatures.is_signed_with(connection, token) for token in tokens):
                    connection.scope[_SIGNED_ID] = sandbox.id
                    return tenant
        return None


async def access_token(request: Request, id: str) -> str:
    """Derived from the caller's token, so it is revoked with that, and from the service's secret,
    so a token's hash does not give it. A sandbox that has ended can still answer that it has."""
    secret = await sandboxes_of(request).service.signer.secret()
    digests = [token.digest for token in tenant_of(request).settings.tokens]
    own = digest_of(request.headers.get(KEY_HEADER, ""))
    if not digests:
        raise Problem(401, "The token was revoked.")
    return _derive(secret, own if own in digests else digests[0], id)


def _derive(secret: bytes, digest: bytes, id: str) -> str:
    return hmac.new(secret, f"e2b/{digest.hex()}/{id}".encode(), "sha256").hexdigest()


def sandboxes_of(request: Request) -> Sandboxes:
    sandboxes: Sandboxes = request.app.state.sandboxes
    return sandboxes


async def named(request: Request, id: str) -> Sandbox:
    """The sandbox that a call to the control plane names, running or paused."""
    sandbox = await sandboxes_of(request).get(tenant_of(request), id)
    if not sandbox or sandbox.facts.snapshot_of:
        raise Problem(404, f"There is no sandbox {id!r:.60}. It may have ended.")
    return sandbox


async def addressed(request: Request) -> Sandbox:
    """The running sandbox that the request's header names."""
    if not (id := request.scope.get(_SIGNED_ID) or request.headers.get(ID_HEADER)):
        raise Problem(400, "The header E2b-Sandbox-Id is missing. Use a newer version of the SDK.")
    sandbox = await sandboxes_of(request).get(tenant_of(request), id)
    if not sandbox or sandbox.facts.snapshot_of:
        raise Problem(410, _ENDED)
    if sandbox.paused:
        if not sandbox.facts.auto_resume:
            raise Problem(410, "It is paused, and connect() resumes it")
        await sandbox.resume(sandbox.facts.timeout)
    return sandbox
