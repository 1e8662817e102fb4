"""The token that opens only one sandbox, and the URLs that are signed with it."""

from __future__ import annotations

import hmac
from collections.abc import Iterable
from urllib.parse import urlencode

from starlette.requests import HTTPConnection, Request

from ..frontend import tenant_of
from ..problems import Problem
from ..tenant import Tenant
from ..tenant_settings import digest_of
from . import signatures
from .sandbox import FACTS, Facts
from .sandboxes import ENDED, ID, ID_HEADER, SANDBOX_PATHS, SIGNED_ID, Sandboxes, sandboxes_of

KEY_HEADER = "x-api-key"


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


async def tenant_by_access_token(sandboxes: Sandboxes, connection: HTTPConnection) -> Tenant | None:
    if signatures.is_signed(connection):
        return await _tenant_by_signature(sandboxes, connection)
    service, headers, found = sandboxes.service, connection.headers, None
    # The calls on contexts send only the second.
    offered = headers.get("x-access-token") or headers.get("e2b-traffic-access-token")
    if not (offered and connection.scope["path"].startswith(SANDBOX_PATHS)):
        return None
    secret, id = await service.signer.secret(), headers.get(ID_HEADER, "")
    for tenant in service.tenants:
        for token in tenant.settings.tokens:
            expected = _derive(secret, token.digest, id)
            if hmac.compare_digest(expected.encode(), offered.encode()):
                found = tenant
    # With no store, a restart ends both the secret and the sandboxes. The SDK must hear which.
    may_be_from_before = not (found or service.settings.store) and ID.fullmatch(id)
    if may_be_from_before and all(known.id != id for known in sandboxes.known()):
        raise Problem(410, ENDED)
    return found


async def _tenant_by_signature(sandboxes: Sandboxes, connection: HTTPConnection) -> Tenant | None:
    """Such a URL names no sandbox, so each that runs is tried: those here, and then the others."""
    signatures.check_expiry(connection)
    service, method = sandboxes.service, connection.scope.get("method", "")
    secret, is_asked = await service.signer.secret(), service.is_asked(connection)
    if is_asked:  # always with a GET
        method = connection.query_params.get("method", "")

    def signer_among(candidates: Iterable[tuple[str, str]]) -> Tenant | None:
        for tenant_id, id in candidates:
            tenant = service.tenants.get(tenant_id)
            for each in tenant.settings.tokens if tenant else ():
                if signatures.is_signed_with(connection, method, _derive(secret, each.digest, id)):
                    connection.scope[SIGNED_ID] = id
                    return tenant
        return None

    found = signer_among((s.tenant.id, s.id) for s in sandboxes.known() if not s.has_ended)
    await service.started.wait()
    if found or is_asked or not (service.replicas and service.replicas.is_open):
        return found
    query = urlencode({"path": "", **connection.query_params, "method": method})
    if found := signer_among((await service.ask_others(connection, query)).bodies):
        return found
    owners = {id: each.id for each in service.tenants for id in (each.id, *each.adopted_ids)}
    return signer_among(
        (owners.get(key.partition("/")[0], ""), key.partition("/")[2])
        for key, metadata in (await service.replicas.left_behind.with_metadata(FACTS)).items()
        if (facts := Facts.of(metadata)) and (facts.ends or facts.auto_resume)
    )
