"""A result as a reply, for the routes that run something."""

from typing import Annotated, Any

from fastapi import Header, Query, Request, Response

from ...api.job import AsyncJob
from ...relay import Start, relay
from ...result import Result
from ...session import LocalSession
from ...session.jobs import LocalJob
from ...wire import LONGEST_WAIT
from ..problems import Json
from ..results import render
from . import schemas
from .lookup import describe
from .streams import Emit, Events, wants_events

RESULT = schemas.reply_of(schemas.Result, "each `output`, then `session` and `result`, or `error`.")

Wait = Annotated[float, Query(ge=0, le=LONGEST_WAIT, description="Seconds to wait for news.")]
IdempotencyKey = Annotated[
    str | None,
    Header(
        description="A repeated request with this key runs once, and hanging up does not stop it."
    ),
]


def result_body(result: Result) -> dict[str, Any]:
    return result.to_dict() | {"text": result.to_text()}


async def stream(request: Request, session: LocalSession, start: Start[Result], emit: Emit) -> None:
    result = await relay(start, lambda item: emit("output", item))
    await emit("session", describe(request, session))
    await emit("result", await render(result_body, result))


async def follow(job: LocalJob, since: int, emit: Emit) -> None:
    async for output in AsyncJob(job).outputs(since):
        await emit("output", output)
    await emit("result", await render(result_body, await AsyncJob(job).result()))


async def reply_with_job(request: Request, job: LocalJob) -> Response:
    """As if it had run for this request."""
    if wants_events(request):
        return Events(lambda emit: follow(job, 0, emit))
    result = await AsyncJob(job).result()
    if job.error:
        raise job.error
    return Json(await render(result_body, result))
