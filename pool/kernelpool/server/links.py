"""Serves signed download links. The signature is their one credential."""

from __future__ import annotations

from fastapi import Request, Response
from starlette.requests import HTTPConnection

from .frontend import TENANT, Frontend, new_api
from .problems import Problem
from .service import Service
from .signing import ROUTE, Link
from .tenant import Tenant
from .v1.downloads import Download


def frontend(service: Service) -> Frontend:
    api = new_api()

    def tenants_of(link: Link) -> list[Tenant]:
        return [
            tenant
            for tenant in service.tenants
            if link.tenant in (tenant.id, *tenant.adopted_ids) and tenant.settings.tokens
        ]

    @api.api_route(ROUTE + "/{link:path}", methods=["GET", "HEAD"])
    async def follow_link(request: Request) -> Response:
        link = await service.signer.check(request)
        for tenant in tenants_of(link):
            request.scope[TENANT] = tenant
            session = await tenant.get(link.session)
            if session and session.id == link.lease:
                return Download(request, session, link.path)
        raise Problem(410, "The session that had this file has ended.", "closed", reason="closed")

    async def session_of(request: HTTPConnection) -> str | None:
        link = await service.signer.check(request)
        for tenant in tenants_of(link):
            request.scope[TENANT] = tenant
            return link.session
        return None

    return Frontend(app=api, paths=(ROUTE,), needs_token=False, session_of=session_of)
