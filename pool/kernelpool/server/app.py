"""The whole service as one ASGI app."""

from __future__ import annotations

from collections.abc import Callable

from . import dashboard, e2b, gateway, links, mcp, v1
from .frontend import Frontend
from .guard import Guard
from .service import Service

FRONTENDS: list[Callable[[Service], Frontend]] = [
    v1.frontend,
    mcp.frontend,
    e2b.frontend,
    gateway.frontend,
    links.frontend,
    dashboard.frontend,
    dashboard.page_frontend,
]


def create_app(service: Service) -> Guard:
    return Guard(service, [frontend(service) for frontend in FRONTENDS])
