"""The whole service as one ASGI app."""

from __future__ import annotations

from collections.abc import Callable

from . import dashboard, e2b, gateway, mcp, v1
from .door import Door
from .guard import Guard
from .service import Service

DOORS: list[Callable[[Service], Door]] = [
    v1.door,
    mcp.door,
    e2b.door,
    gateway.door,
    dashboard.door,
    dashboard.page_door,
]


def create_app(service: Service) -> Guard:
    return Guard(service, [door(service) for door in DOORS])
