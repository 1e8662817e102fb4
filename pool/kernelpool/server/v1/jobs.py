"""Cells that go on when their client has gone."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from ...arguments import CellArguments
from ...session.jobs import LocalJob
from ...wire import from_segment
from ..frontend import tenant_of, while_connected
from ..problems import Json
from ..results import render
from . import schemas
from .lookup import find
from .replies import IdempotencyKey, Wait, follow, result_body
from .schemas import Cell, Key
from .streams import Events, wants_events

router = APIRouter(prefix="/sessions/{key}/jobs", tags=["jobs"])

JobId = Annotated[str, Path(description="The `id` that submitting it gave.")]


@router.post("", status_code=202, responses={202: {"model": schemas.JobRow}})
async def submit(
    request: Request, key: Key, cell: Cell, idempotency_key: IdempotencyKey = None
) -> Response:
    """Queue a cell in the key's session, which is made on first use."""
    arguments = CellArguments(**dict(cell))
    tenant_of(request).check_timeout(cell.timeout)

    async def work() -> LocalJob:
        session = await find(request, key, create=True)
        return await session.submit_job(arguments, idempotency_key)

    job = await while_connected(request, work())
    return Json({"id": job.id, "done": await job.wait(0) is not None}, 202)


@router.get("", responses=schemas.reply_of(schemas.Jobs))
async def list_jobs(request: Request, key: Key) -> Response:
    """The jobs that the session remembers, the oldest first."""
    jobs = await (await find(request, key)).list_jobs()
    return Json({"jobs": [{"id": id, "done": done} for id, done in jobs.items()]})


@router.get("/{id}", responses=schemas.reply_of(schemas.Job))
async def get_job(request: Request, key: Key, id: JobId, wait: Wait = 0) -> Response:
    """Whether it has finished, and then its result. This wakes no session."""
    job = await _find_job(request, key, id)
    result = await while_connected(request, job.wait(wait))
    body = await render(result_body, result) if result else None
    return Json({"id": job.id, "done": result is not None, "result": body})


@router.get(
    "/{id}/outputs",
    responses=schemas.reply_of(schemas.JobOutputs, "each `output`, then `result`."),
)
async def get_outputs(
    request: Request,
    key: Key,
    id: JobId,
    since: Annotated[int, Query(ge=0, lt=2**31, description="How many to pass over.")] = 0,
    wait: Wait = 0,
) -> Response:
    """Its outputs from an offset. Hanging up leaves the job running."""
    job = await _find_job(request, key, id)
    if wants_events(request):
        return Events(lambda emit: follow(job, since, emit))
    outputs, done = await while_connected(request, job.read(since, wait))
    return Json({"outputs": outputs, "next": since + len(outputs), "done": done})


@router.post("/{id}/cancel", status_code=204)
async def cancel_job(request: Request, key: Key, id: JobId) -> None:
    """Interrupt it, or take it out of the queue."""
    await (await _find_job(request, key, id)).cancel()


async def _find_job(request: Request, key: str, id: str) -> LocalJob:
    return await (await find(request, key)).job(from_segment(id))
