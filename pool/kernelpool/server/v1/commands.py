"""Commands: those that a request waits for, and those that run in the background."""

import base64
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import BaseModel, Field

from ...arguments import SIGKILL, CommandArguments
from ...relay import OutputSink, Running
from ...result import Result
from ...session.execution.process import LocalProcess
from ...wire import LONGEST_WAIT
from ..frontend import tenant_of, while_connected
from ..problems import Json
from ..results import render
from . import schemas
from .lookup import find
from .replies import RESULT, IdempotencyKey, Wait, reply_with_job, result_body, stream
from .schemas import Key
from .streams import Emit, Events, wants_events

router = APIRouter(prefix="/sessions/{key}", tags=["commands"])

ProcessId = Annotated[str, Path(description="The `id` that starting it gave.")]


class Command(schemas.Body):
    command: str | list[str] = Field(
        description="A line for bash, or a program and its arguments.", examples=["ls -l"]
    )
    stdin: str | None = Field(None, description="All of its input, as text.")
    stdin_base64: str | None = Field(None, description="The same, for bytes.")
    cwd: str | None = Field(None, description="From /workspace, or absolute.")
    env: dict[str, str] | None = Field(None, description="Added to the sandbox's environment.")
    timeout: float | None = Field(
        None,
        ge=0.001,
        allow_inf_nan=False,
        description="Seconds. If left out: the pool's own, or none for a background command.",
    )

    def arguments(self, request: Request) -> CommandArguments:
        tenant_of(request).check_timeout(self.timeout)
        stdin: bytes | str | None = self.stdin
        if self.stdin_base64 is not None:
            if stdin is not None:
                raise ValueError("Give stdin or stdin_base64, not both.")
            try:
                stdin = base64.b64decode(self.stdin_base64, validate=True)
            except ValueError as error:
                raise ValueError(f"stdin_base64 is not base64: {error}") from None
        return CommandArguments(self.command, stdin, self.cwd, self.env, self.timeout)


class Signal(schemas.Body):
    signal: int = Field(
        SIGKILL, ge=1, le=64, description="9 ends all its descendants; others go to its group."
    )


class ProcessRow(BaseModel):
    id: str
    pid: int = Field(description="In the sandbox.")
    command: str
    done: bool


class Process(ProcessRow):
    result: schemas.Result | None


class Processes(BaseModel):
    processes: list[ProcessRow]


def _row(process: LocalProcess) -> dict[str, Any]:
    done = not process.running
    return {"id": process.id, "pid": process.pid, "command": process.command, "done": done}


async def _find(request: Request, key: str, id: str) -> LocalProcess:
    session = await find(request, key)
    with session.in_use():
        return session.processes.get(id)


@router.post("/exec", responses=RESULT)
async def execute(
    request: Request, key: Key, command: Command, idempotency_key: IdempotencyKey = None
) -> Response:
    """Run a command in the key's session, which is made on first use. Hanging up kills it."""
    arguments = command.arguments(request)

    async def work() -> Response:
        session = await find(request, key, create=True)

        def start(sink: OutputSink | None) -> Running[Result]:
            return session.execute(arguments, sink)

        if idempotency_key is not None:
            job = await session.submit_call(start, arguments, idempotency_key)
            return await reply_with_job(request, job)
        if not wants_events(request):
            return Json(await render(result_body, await start(None).result()))
        with session.in_use():
            await session.resume()  # a full pool is a 429, and not an event
        return Events(lambda emit: stream(request, session, start, emit))

    return await while_connected(request, work())


@router.post("/processes", status_code=201, responses={201: {"model": ProcessRow}})
async def spawn(request: Request, key: Key, command: Command) -> Response:
    """Start a command in the background. With no `stdin`, its input stays open."""
    arguments = command.arguments(request)

    async def work() -> LocalProcess:
        return await (await find(request, key, create=True)).spawn(arguments)

    return Json(_row(await while_connected(request, work())), 201)


@router.get("/processes", responses=schemas.reply_of(Processes))
async def list_processes(request: Request, key: Key) -> Response:
    """The background commands that run, and the latest that have ended."""
    processes = await (await find(request, key)).list_processes()
    return Json({"processes": list(map(_row, processes))})


@router.get("/processes/{id}", responses=schemas.reply_of(Process))
async def get_process(request: Request, key: Key, id: ProcessId, wait: Wait = 0) -> Response:
    """Whether it has ended, and then its result."""
    process = await _find(request, key, id)
    result = await while_connected(request, process.wait(wait))
    row = _row(process) | {"done": result is not None}
    return Json(row | {"result": await render(result_body, result) if result else None})


@router.get(
    "/processes/{id}/outputs",
    responses=schemas.reply_of(schemas.JobOutputs, "each `output`, then `result`."),
)
async def get_process_outputs(
    request: Request,
    key: Key,
    id: ProcessId,
    since: Annotated[int, Query(ge=0, lt=2**63, description="How many bytes to pass over.")] = 0,
    wait: Wait = 0,
) -> Response:
    """What it has printed, from an offset. Hanging up leaves it running."""
    process = await _find(request, key, id)

    async def follow(emit: Emit) -> None:
        offset, more = since, True
        while more:
            outputs, offset, more = await process.read(offset, LONGEST_WAIT)
            for output in outputs:
                await emit("output", output)
        await emit("result", await render(result_body, await process.ended()))

    if wants_events(request):
        return Events(follow)
    outputs, offset, more = await while_connected(request, process.read(since, wait))
    return Json({"outputs": outputs, "next": offset, "done": not more})


@router.post("/processes/{id}/stdin", status_code=204, openapi_extra=schemas.UPLOAD)
async def write_stdin(
    request: Request,
    key: Key,
    id: ProcessId,
    close: Annotated[bool, Query(description="End its input after this.")] = False,
) -> None:
    """Send the body to its standard input."""
    process = await _find(request, key, id)
    if (data := await request.body()) or not close:
        await while_connected(request, process.write(data))
    if close:
        await process.close_stdin()


@router.post("/processes/{id}/kill", status_code=204)
async def kill_process(
    request: Request, key: Key, id: ProcessId, signal: Signal | None = None
) -> None:
    """End it and all its descendants, or send it another signal."""
    await (await _find(request, key, id)).kill(signal.signal if signal else SIGKILL)
