"""Making and finding a tenant's sandboxes."""

from __future__ import annotations

import hmac
import re
import secrets
import weakref
from collections.abc import Mapping
from typing import Annotated

from pydantic import StringConstraints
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
from .sandbox import Facts, Sandbox

ID_HEADER = "e2b-sandbox-id"
IDEMPOTENCY_HEADER = "idempotency-key"
SIGNED_ID = "kernelpool.e2b_sandbox"  # in a scope: the sandbox that its URL's signature is of
SANDBOX_PATHS = (
    "/execute",
    "/contexts",
    "/files",
    "/health",
    "/filesystem.Filesystem",
    "/process.Process",
)
ID = re.compile("e2b[0-9a-f]{32}")
ENDED = "It was killed, timed out, or was idle for too long"

Text = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]
Variables = dict[Annotated[str, StringConstraints(pattern=r"^[^=\x00]+$")], Text]


class Sandboxes:
    def __init__(self, service: Service) -> None:
        self.service = service
        # Its timer keeps each one that runs or is held. The others are in the store.
        self._known = weakref.WeakValueDictionary[str | None, Sandbox]()  # by the pool's key

    def known(self) -> list[Sandbox]:
        """Of every tenant, without asking the store."""
        return list(self._known.values())

    async def session_of(self, request: HTTPConnection) -> str | None:
        """For the router."""
        path = request.scope["path"]
        match path.removeprefix("/v2").split("/"):
            case ["", "sandboxes"] if request.scope.get("method") == "POST":
                id = await self.repeatable_id(request)
            case ["", "sandboxes", id, *_]:
                pass
            case _:
                id = addressed_id(request) if path.startswith(SANDBOX_PATHS) else None
        return id if id and ID.fullmatch(id) else None

    async def repeatable_id(self, request: HTTPConnection) -> str | None:
        """Among replicas an idempotency key gives the id, so that each repeat finds the sandbox."""
        if not (self.service.replicas and (key := request.headers.get(IDEMPOTENCY_HEADER))):
            return None
        text = f"e2b-id/{tenant_of(request).id}/{key}".encode()
        return f"e2b{hmac.new(await self.service.signer.secret(), text, 'sha256').hexdigest()[:32]}"

    async def create(
        self,
        tenant: Tenant,
        facts: Facts,
        profile: str | None,
        env: Mapping[str, str],
        metadata: Mapping[str, str],
        restore: Checkpoint | None = None,
        id: str | None = None,
    ) -> Sandbox:
        arguments = LeaseArguments(profile, env, {**metadata, **facts.as_metadata()})
        id = id or f"e2b{secrets.token_hex(16)}"
        session = await tenant.lease(id, restore, arguments=arguments)
        try:
            await (sandbox := self._add(session, facts)).start()
        except BaseException:
            session.end()
            raise
        return sandbox

    def _add(self, session: LocalSession, facts: Facts) -> Sandbox:
        self._known[session.key] = sandbox = Sandbox(self.service, session, facts, self._check_room)
        return sandbox

    def _known_as(self, tenant: Tenant, id: str) -> Sandbox | None:
        found = map(self._known.get, tenant.pool_keys(id))
        return next((sandbox for sandbox in found if sandbox and sandbox.tenant is tenant), None)

    def _of(self, tenant: Tenant, session: LocalSession) -> Sandbox | None:
        id = tenant.name_of(session)
        sandbox = self._known_as(tenant, id)
        if not (sandbox and (sandbox.held or sandbox.session is session)):
            if not (ID.fullmatch(id) and (facts := Facts.of(session.metadata))):
                return None
            sandbox = self._add(session, facts)
        sandbox.follow()
        return sandbox

    async def get(self, tenant: Tenant, id: str) -> Sandbox | None:
        """A sandbox or a snapshot."""
        if (known := self._known_as(tenant, id)) and known.held:
            return known
        session = await tenant.get(id) if ID.fullmatch(id) else None
        if sandbox := self._of(tenant, session) if session else None:
            await sandbox.settle()
        return sandbox if sandbox and not sandbox.has_ended else None

    async def of(self, tenant: Tenant, *, stored: bool) -> list[Sandbox]:
        """Sandboxes and snapshots, the oldest first. Without `stored`, some that sleep lack."""
        found = {self._of(tenant, session) for session in await tenant.sessions(asleep=stored)}
        if self.service.replicas:  # one that is waking here is in no list yet
            awake = self.service.pool.awake
            found.update(s for key, s in self._known.items() if awake(key or "") is s.session)
        else:  # among replicas, one that sleeps here may be awake elsewhere
            found.update(s for s in self._known.values() if s.held or not s.paused)
        for sandbox in filter(None, found):
            await sandbox.settle()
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


def sandboxes_of(request: Request) -> Sandboxes:
    sandboxes: Sandboxes = request.app.state.sandboxes
    return sandboxes


async def named(request: Request, id: str) -> Sandbox:
    """The sandbox that a call to the control plane names, running or paused."""
    sandbox = await sandboxes_of(request).get(tenant_of(request), id)
    if not sandbox or sandbox.facts.snapshot_of:
        raise Problem(404, f"There is no sandbox {id!r:.60}. It may have ended.")
    return sandbox


def addressed_id(request: HTTPConnection) -> str | None:
    return request.scope.get(SIGNED_ID) or request.headers.get(ID_HEADER)


async def addressed(request: Request) -> Sandbox:
    """The running sandbox that the request's header names."""
    if not (id := addressed_id(request)):
        raise Problem(400, "The header E2b-Sandbox-Id is missing. Use a newer version of the SDK.")
    sandbox = await sandboxes_of(request).get(tenant_of(request), id)
    if not sandbox or sandbox.facts.snapshot_of:
        raise Problem(410, ENDED)
    if sandbox.paused:
        if not sandbox.facts.auto_resume:
            raise Problem(410, "It is paused, and connect() resumes it")
        await sandbox.resume(sandbox.facts.timeout)
    return sandbox
