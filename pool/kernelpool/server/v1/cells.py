"""Running cells."""

from typing import Any

from fastapi import APIRouter, Request, Response

from ...config import check_code
from ...result import Result
from ...session import AsyncSession
from ..frontend import tenant_of, while_connected
from ..problems import Json
from . import schemas
from .desk import desk_of, find
from .schemas import Cell, Key
from .streams import Emit, Events, wants_events

router = APIRouter(tags=["cells"])

_RESULT = schemas.gives(schemas.Result, "each `output`, then `session` and `result`, or `error`.")


@router.post("/sessions/{key}/run", responses=_RESULT)
async def run(request: Request, key: Key, cell: Cell) -> Response:
    """Run a cell in the key's session, which is made on first use. Hanging up stops the cell."""
    check_code(cell.code)  # a bad argument should not cost a sandbox

    async def work() -> Response:
        session = await find(request, key, create=True)
        if wants_events(request):
            return Events(lambda emit: _stream(request, session, cell, emit))
        return Json(_body(await session.run(cell.code, timeout=cell.timeout)))

    return await while_connected(request, work())


@router.post("/run", responses=_RESULT)
async def run_once(request: Request, cell: Cell) -> Response:
    """Run one cell in a sandbox of its own."""
    leasing = tenant_of(request).lease_for_one(cell.code, cell.timeout)
    session = await while_connected(request, leasing)
    if wants_events(request):
        return Events(
            lambda emit: _stream(request, session, cell, emit), lambda: session._end("closed")
        )
    async with session:
        result = await while_connected(request, session.run(cell.code, timeout=cell.timeout))
    return Json(_body(result))


@router.post("/sessions/{key}/interrupt", status_code=204)
async def interrupt(request: Request, key: Key) -> None:
    """Stop the running cell, if there is one."""
    await (await find(request, key)).interrupt()


async def _stream(request: Request, session: AsyncSession, cell: Cell, emit: Emit) -> None:
    # Outputs queue in the session, within its caps, so a slow reader delays no deadline.
    result = await session.run(
        cell.code, timeout=cell.timeout, on_output=lambda output: emit("output", output)
    )
    await emit("session", desk_of(request).describe(request, session))
    await emit("result", _body(result))


def _body(result: Result) -> dict[str, Any]:
    return result.to_dict() | {"text": result.to_text()}
