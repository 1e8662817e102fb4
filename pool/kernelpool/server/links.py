"""Serves signed download links. The signature is their one credential."""

from __future__ import annotations

from fastapi import Request, Response

from .frontend import TENANT, Frontend, new_api
from .problems import Problem
from .service import Service
from .signing import ROUTE
from .v1.downloads import Download


def frontend(service: Service) -> Frontend:
    api = new_api()

    @api.api_route(ROUTE + "/{link:path}", methods=["GET", "HEAD"])
    async def follow_link(request: Request) -> Response:
        link = await service.signer.check(request)
        for tenant in service.tenants:
            if link.tenant in (tenant.id, *tenant.adopted_ids) and tenant.settings.tokens:
                request.scope[TENANT] = tenant
                session = await tenant.get(link.session)
                if session and session.id == link.lease:
                    return Download(request, session, link.path)
        raise Problem(410, "The session that had this file has ended.", "closed", reason="closed")

    return Frontend(app=api, paths=(ROUTE,), needs_token=False)
