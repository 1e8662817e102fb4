"""E2B's sandboxes: each a lease with a time to live, and a token that opens only that one."""

from __future__ import annotations

import asyncio
import hmac
import inspect
import secrets
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from typing import Annotated, Any

from pydantic import StringConstraints
from starlette.requests import HTTPConnection, Request

from ...jupyter.executor import Executor
from ...kernel import Message
from ...session import LocalSession
from ...session.execution.cell import Cell
from ...tasks import Tasks
from ..frontend import tenant_of
from ..problems import Problem
from ..registry import Registry
from ..service import Service
from ..tenant import Tenant
from . import inside

ID_HEADER = "e2b-sandbox-id"
SANDBOX_PATHS = (
    "/execute",
    "/contexts",
    "/files",
    "/health",
    "/filesystem.Filesystem",
    "/process.Process",
)

Text = Annotated[str, StringConstraints(pattern=r"^[^\x00]*$")]
Variables = dict[Annotated[str, StringConstraints(pattern=r"^[^=\x00]+$")], Text]

_SOURCE = inspect.getsource(inside)


def unsupported(what: str, advice: str = "") -> Problem:
    # Not 404, which the SDK would report as a missing sandbox.
    return Problem(400, f"kernelpool does not support {what}. {advice}".strip())


def call_inside(function: str, *arguments: object, note: str = "") -> Message:
    """A request to call one of inside.py's functions, which leaves no name, `_` or `In` behind."""
    load = f"__import__('builtins').exec({_SOURCE!r}, names)"
    call = f"(lambda names: {load} or names[{function!r}](*{arguments!r}))({{}})"
    content = Message.execute(note, silent=True).content
    return Message("execute_request", content | {"user_expressions": {"answer": call}})


def answer_of(cell: Cell) -> int | None:
    """The number that the function returned."""
    reply: Any = cell.reply
    try:
        number = int(reply["user_expressions"]["answer"]["data"]["text/plain"][:12], 0)
    except (LookupError, TypeError, ValueError):
        return None
    return number if 0 <= number < 256 else None


class Sandbox:
    def __init__(self, tenant: Tenant, session: LocalSession) -> None:
        self.id = tenant.name_of(session)
        self.tenant = tenant
        self.session = session
        self.template = ""
        self.idempotency_key: str | None = None
        self.metadata: dict[str, str] = {}
        self.envs: dict[str, str] = {}
        self.started = self.ends = datetime.now(timezone.utc)
        self.executor = Executor(session, 0)
        self.turn = asyncio.Lock()  # one call's variables must not reach another's code
        self.commands: dict[int, tuple[dict[str, Any], Cell]] = {}
        self.tasks = Tasks()
        self._timer: asyncio.TimerHandle | None = None
        self._has_envs: str | None = None  # the sandbox that has `envs`
        session.on_close.append(self._stop_timer)

    def end_in(self, seconds: float) -> None:
        self._stop_timer()
        self.ends = datetime.now(timezone.utc) + timedelta(seconds=seconds)
        self._timer = asyncio.get_running_loop().call_later(seconds, self.session.end)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    async def ask(self, function: str, *arguments: object) -> int | None:
        cell = Cell(
            call_inside(function, *arguments), self.session.settings.control_timeout, quiet=True
        )
        await self.session.request(cell)
        return answer_of(cell)

    async def set_variables(self, for_one_cell: Mapping[str, str]) -> None:
        """The sandbox's own are set once in each replacement, so a cell may change them."""
        if not (self.envs or for_one_cell):
            return
        kernel = await self.session.kernel()
        lasting = {} if self._has_envs == kernel.id else self.envs
        if lasting or for_one_cell:
            if await self.ask("set_variables", lasting, dict(for_one_cell)) is None:
                raise Problem(409, "The kernel did not take the environment variables. Try again.")
            self._has_envs = kernel.id


class Sandboxes:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.live: Registry[Sandbox] = Registry()
        self._secret = secrets.token_bytes(32)

    def access_token(self, tenant: Tenant, id: str) -> str:
        """Derived, not kept: a sandbox that has ended must still answer that it has."""
        return hmac.new(self._secret, f"{tenant.id}/{id}".encode(), "sha256").hexdigest()

    def tenant_by_access_token(self, connection: HTTPConnection) -> Tenant | None:
        headers, found = connection.headers, None
        # The calls on contexts send only the second.
        offered = headers.get("x-access-token") or headers.get("e2b-traffic-access-token")
        if offered and connection.scope["path"].startswith(SANDBOX_PATHS):
            for tenant in self.service.tenants:
                expected = self.access_token(tenant, headers.get(ID_HEADER, ""))
                if hmac.compare_digest(expected.encode(), offered.encode()):
                    found = tenant
        return found


def sandboxes_of(request: Request) -> Sandboxes:
    sandboxes: Sandboxes = request.app.state.sandboxes
    return sandboxes


def addressed(request: Request) -> Sandbox:
    """The sandbox that the request's header names."""
    if not (id := request.headers.get(ID_HEADER)):
        raise Problem(400, "The header E2b-Sandbox-Id is missing. Use a newer version of the SDK.")
    if not (sandbox := sandboxes_of(request).live.get(tenant_of(request).id, id)):
        raise Problem(410, "It was killed, timed out, or was idle for too long")
    return sandbox
