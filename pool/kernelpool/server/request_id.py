"""The id that ties a reply to the log lines that its request caused."""

from __future__ import annotations

import re
import secrets
from contextvars import ContextVar

from starlette.types import Scope

HEADER = b"x-request-id"

# Tasks and timers inherit it from the request that started them.
current: ContextVar[str | None] = ContextVar("request_id", default=None)

_SCOPE_KEY = "kernelpool.request_id"
_ACCEPTED = re.compile(rb"[\w.:=+/-]{1,128}")


def begin(scope: Scope) -> bytes:
    """The client's or its proxy's id is kept, if it is fit for a header and a log."""
    given = next((value for name, value in scope["headers"] if name == HEADER), b"")
    scope[_SCOPE_KEY] = id = given.decode() if _ACCEPTED.fullmatch(given) else secrets.token_hex(8)
    current.set(id)
    return id.encode()


def of(scope: Scope) -> str:
    return str(scope[_SCOPE_KEY])


def resume(scope: Scope) -> None:
    """For a task that serves this request, but was started by another."""
    current.set(of(scope))
