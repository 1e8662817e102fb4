"""Running cells."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ...arguments import CellArguments
from ...relay import OutputSink, Running
from ...result import Result
from ..frontend import tenant_of, while_connected
from ..problems import Json
from ..results import render
from .lookup import find
from .replies import RESULT, IdempotencyKey, reply_with_job, result_body, stream
from .schemas import Cell, Key
from .streams import Events, wants_events

router = APIRouter(tags=["cells"])


@router.post("/sessions/{key}/run", responses=RESULT)
async def run(
    request: Request, key: Key, cell: Cell, idempotency_key: IdempotencyKey = None
) -> Response:
    """Run a cell in the key's session, which is made on first use. Hanging up stops the cell."""
    arguments = CellArguments(**dict(cell))
    tenant_of(request).check_timeout(cell.timeout)

    async def work() -> Response:
        session = await find(request, key, create=True)
        if idempotency_key is not None:
            job = await session.submit_job(arguments, idempotency_key)
            return await reply_with_job(request, job)
        execution = session.cell(arguments)
        if not wants_events(request):
            return Json(await render(result_body, await session.request(execution)))
        with session.in_use():
            await session.resume(execution)  # a full pool is a 429, and not an event
        return Events(
            lambda emit: stream(request, session, partial(session.submit, execution), emit)
        )

    return await while_connected(request, work())


@router.post("/run", responses=RESULT)
async def run_once(
    request: Request, cell: Cell, idempotency_key: IdempotencyKey = None
) -> Response:
    """Run one cell in a sandbox of its own."""
    arguments = CellArguments(**dict(cell))
    tenant_of(request).check_timeout(cell.timeout)
    if idempotency_key is not None:
        return await while_connected(request, _run_once_as_job(request, arguments, idempotency_key))
    session = await while_connected(request, tenant_of(request).lease_for_one())
    execution = session.cell(arguments)
    if wants_events(request):
        return Events(
            lambda emit: stream(request, session, partial(session.submit, execution), emit),
            session.end,
        )
    try:
        result = await while_connected(request, session.request(execution))
        return Json(await render(result_body, result))
    finally:
        session.end()


async def _run_once_as_job(request: Request, arguments: CellArguments, key: str) -> Response:
    tenant = tenant_of(request)

    async def run(sink: OutputSink | None) -> Result:
        session = await tenant.lease_for_one()
        try:
            return await session.start(arguments, sink).result()
        finally:
            session.end()

    jobs = request.app.state.jobs[tenant.id]
    job = await jobs.submit(lambda sink: Running.of(run(sink)), arguments, key)
    return await reply_with_job(request, job)


@router.post("/sessions/{key}/interrupt", status_code=204)
async def interrupt(request: Request, key: Key) -> None:
    """Stop the running cell, if there is one."""
    await (await find(request, key)).interrupt()
