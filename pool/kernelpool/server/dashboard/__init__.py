"""The dashboard, its data, and the metrics, each as far as the tenant may see them."""

import base64
import hashlib
import time
from dataclasses import asdict
from importlib.resources import files

from fastapi import Request, Response
from fastapi.responses import HTMLResponse
from prometheus_client.exposition import choose_encoder

from .. import metrics
from ..frontend import Frontend, new_api, tenant_of
from ..overview import describe_session, with_memory
from ..problems import Json, Problem, as_json
from ..service import Service
from .history import STEP_SECONDS, STEPS, RecentEvents


def frontend(service: Service) -> Frontend:
    api, history, registry = new_api(), RecentEvents(service), metrics.watch(service.pool)

    @api.get("/metrics")
    async def read_metrics(request: Request) -> Response:
        encode, kind = choose_encoder(request.headers.get("accept", ""))
        visible = metrics.Visible(service, registry, tenant_of(request))
        return Response(encode(visible), media_type=kind)

    @api.get("/dashboard.json")
    async def read_data(request: Request) -> Response:
        tenant = tenant_of(request)
        sessions = await tenant.sessions()
        rows = [
            describe_session(tenant, session) | {"memory_limit": session.settings.limits.memory}
            for session in sessions
        ]
        stats, times = service.accounting.stats_for(tenant), history.times_for(tenant)
        data = {
            "sessions": await with_memory(sessions, rows),
            "stats": asdict(stats),
            "tenant": None if tenant.settings.is_plain else tenant.id,
            "usage": service.accounting.usage_for(tenant),
            "warm_size": sum(service.pool.profiles[name].settings.warm for name in stats.profiles),
            "memory_limit": service.settings.limits.memory,
            "now": time.time(),
            "span": STEPS * STEP_SECONDS,
            "cells": times["cell"].points(),
            "waits": times["lease"].points(),
            "ends": list(history.ends[tenant]),
        }
        return Json(data)

    return Frontend(app=api, paths=("/metrics", "/dashboard.json"))


def page_frontend(_: Service) -> Frontend:
    """A browser cannot send a token with a page's own request, so it is refused like any other.

    But the refusal's body is the page, which holds no data and asks for the token. So no token is
    ever in a query, which proxies log, or in a cookie, which every port of the host would get.
    """
    page, policy = _assemble()
    api = new_api()

    @api.get("/")
    async def read_page() -> Response:
        return HTMLResponse(page, headers=policy)

    def render(problem: Problem) -> Response:
        if problem.status_code != 401:
            return as_json(problem)
        return HTMLResponse(page, 401, {**policy, **(problem.headers or {})})

    return Frontend(app=api, paths=("/",), render=render)


def _assemble() -> tuple[str, dict[str, str]]:
    page, style, script = (
        files(__name__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    page = page.replace("<style></style>", f"<style>{style}</style>")
    page = page.replace("<script></script>", f"<script>{script}</script>")
    rules = (
        "default-src 'none'",
        f"script-src {_hash(script)}",
        f"style-src {_hash(style)}",
        "img-src data:",
        "connect-src 'self'",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # so no text can be assigned as HTML
    )
    return page, {"Content-Security-Policy": "; ".join(rules)}


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
