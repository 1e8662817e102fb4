"""`run_code`: a cell's output as lines of JSON. Hanging up stops the cell."""

import time
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from ...arguments import CellArguments
from ...jupyter.executor import ERROR_NAMES
from ...kernel_image.guest.frames import CHART_TYPE, E2B_DATA_TYPE, E2B_JSON_TYPE
from ...relay import OutputSink, Running, relay
from ...result import Output, Result
from ...session.execution.cell import Cell
from ...text import without_escapes
from ...wire import to_json
from ..frontend import hang_up
from ..lines import WholeLines
from ..problems import EXPECTED, problem_of
from ..v1.streams import StreamedResponse, Write
from .contexts import language_and_context
from .sandbox import FOREVER, Sandbox
from .sandboxes import Variables, addressed

router = APIRouter()

_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    E2B_JSON_TYPE: "json",
    "application/json": "json",
    "application/javascript": "javascript",
    E2B_DATA_TYPE: "data",
    CHART_TYPE: "chart",
}

Line = dict[str, Any]


class Execution(BaseModel):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: Variables | None = None


@router.post("/execute")
async def execute(request: Request, wanted: Execution) -> Response:
    sandbox = await addressed(request)
    session = sandbox.session
    with session.in_use():
        await session.resume()  # a full pool is a 429, and not a cell's error
    language, context = language_and_context(session, wanted.language, wanted.context_id)
    arguments = CellArguments(
        wanted.code,
        # The SDK does not send its timeout. It hangs up then, and that stops the cell.
        sandbox.tenant.cap_timeout(FOREVER),
        language=language,
        context=context,
        env=wanted.env_vars,
        on_timeout="interrupt",
    )
    cell = session.cell(arguments)
    cell.request = cell.request.with_e2b_formats()

    def start(send: OutputSink | None) -> Running[None]:
        assert send
        return Running.of(_run(sandbox, cell, send))

    async def write_body(write: Write) -> None:
        await relay(start, lambda line: write(to_json(line) + b"\n"))
        if _was_killed(sandbox):
            await hang_up(request)  # the SDK then asks after the sandbox, and raises its own error
        await write(b'{"type":"end_of_execution"}\n')

    return StreamedResponse(write_body, "application/x-ndjson", ping=b'{"type":"keepalive"}\n')


async def _run(sandbox: Sandbox, cell: Cell, send: OutputSink) -> None:
    lines = WholeLines()

    def on_output(output: Output) -> None:
        if output["output_type"] == "stream":
            line = {"type": output["name"], "timestamp": time.time_ns()}
            lines.add(output["name"], output["text"], lambda text: send(line | {"text": text}))
        elif not (cell.halted and output["output_type"] == "error"):  # that is our own SIGINT
            lines.flush()
            send(_line(output))

    sandbox.cells.add(cell)
    try:
        ending = _ending(sandbox, cell, await sandbox.session.request(cell, on_output))
    except EXPECTED as error:
        ending = [_error(type(error).__name__, problem_of(error).message)]
    finally:
        sandbox.cells.discard(cell)
        lines.flush()
    for line in () if _was_killed(sandbox) else ending:
        send(line)


def _was_killed(sandbox: Sandbox) -> bool:
    closed = sandbox.session.closed
    return bool(closed and sandbox.has_ended and closed.reason not in ("pool_closed", "moved"))


def _ending(sandbox: Sandbox, cell: Cell, result: Result) -> list[Line]:
    count = (cell.reply or {}).get("execution_count")
    lines = [{"type": "number_of_executions", "execution_count": count}] * (type(count) is int)
    notice = result.notice
    if result.status == "interrupted" and sandbox.paused:
        notice = f"The sandbox is being paused. {notice}"
    if name := ERROR_NAMES.get(result.status):
        lines.append(_error(name, notice or name, notice or name))
    elif notice:
        text = f"[kernelpool] {notice}\n"
        lines.append({"type": "stderr", "timestamp": time.time_ns(), "text": text})
    return lines


def _error(name: str, value: str, traceback: str = "") -> Line:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def _line(output: Output) -> Line:
    if output["output_type"] == "error":
        traceback = without_escapes("\n".join(output["traceback"]))
        return _error(output["ename"], output["evalue"], traceback)
    data = output["data"]
    known = {name: data[mime] for mime, name in _FORMATS.items() if mime in data}
    text = known.get("text", "")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        known["text"] = text[1:-1]  # E2B gives a string without its quotes
    return known | {
        "type": "result",
        "is_main_result": output["output_type"] == "execute_result",
        "extra": {mime: data[mime] for mime in data if mime not in _FORMATS},
    }
