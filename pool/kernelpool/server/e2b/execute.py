"""`run_code`: a cell's output as lines of JSON. Hanging up stops the cell."""

import contextlib
import time
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from ...config import check_code
from ...errors import KernelPoolError
from ...kernel import Message
from ...relay import OutputSink, Running, relay
from ...spec import WORKSPACE
from ...text import without_escapes
from ...wire import to_json
from ..lines import WholeLines
from ..problems import EXPECTED, Problem, problem_of
from ..v1.streams import StreamedResponse
from .sandboxes import Sandbox, Variables, addressed, unsupported

router = APIRouter()

CONTEXT = {"id": "default", "language": "python", "cwd": WORKSPACE}
_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}

Line = dict[str, Any]


class Execution(BaseModel):
    code: str
    context_id: str | None = None
    language: str | None = None
    env_vars: Variables | None = None


@router.post("/execute")
async def execute(request: Request, wanted: Execution) -> Response:
    sandbox = addressed(request)
    check_code(wanted.code)
    if (wanted.language or "python").lower() != "python":
        advice = "Code is Python here; for a shell, use commands.run."
        raise unsupported(f"the language {wanted.language!r:.40}", advice)
    if wanted.context_id not in (None, CONTEXT["id"]):
        raise _one_context()

    def start(send: OutputSink | None) -> Running[None]:
        assert send
        return Running.of(_run(sandbox, wanted, send))

    return StreamedResponse(
        lambda write: relay(start, lambda line: write(to_json(line) + b"\n")),
        "application/x-ndjson",
    )


@router.get("/contexts")
async def list_contexts(request: Request) -> Any:
    addressed(request)
    return [CONTEXT]


@router.api_route("/contexts{rest:path}", methods=["POST", "DELETE"])
async def change_contexts() -> None:
    raise _one_context()


def _one_context() -> Problem:
    advice = "A sandbox has one; for another, or a fresh one, create another sandbox."
    return unsupported("making, removing or restarting contexts", advice)


async def _run(sandbox: Sandbox, wanted: Execution, send: OutputSink) -> None:
    failed, lines = False, WholeLines()

    def emit(message: Message) -> None:
        nonlocal failed
        failed |= message.type == "error"
        if message.type == "stream":
            name, stamp = message.content["name"], {"timestamp": time.time_ns()}
            lines.add(
                name, message.content["text"], lambda t: send({"type": name, "text": t} | stamp)
            )
        elif line := _line(message):
            lines.flush()
            send(line)

    try:
        async with sandbox.turn:
            try:
                await sandbox.set_variables(wanted.env_vars or {})
                _, reply = await sandbox.executor.execute({"code": wanted.code}, emit)
            finally:
                lines.flush()
                if wanted.env_vars:
                    with contextlib.suppress(KernelPoolError):
                        await sandbox.ask("set_variables", {}, {})
        if reply["status"] == "error" and not failed:  # an unknown %magic is published nowhere
            emit(Message("error", reply))
    except EXPECTED as error:
        text = problem_of(error).message
        send({"type": "error", "name": type(error).__name__, "value": text, "traceback": ""})
    send({"type": "end_of_execution"})


def _line(message: Message) -> Line | None:
    content = message.content
    match message.type:
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "display_data" | "execute_result":
            is_main = message.type == "execute_result"
            return {"type": "result", "is_main_result": is_main, **_formats(content["data"])}
        case "error":
            names = {"name": content["ename"], "value": content["evalue"]}
            traceback = without_escapes("\n".join(content["traceback"]))
            return {"type": "error", **names, "traceback": traceback}
    return None


def _formats(data: dict[str, Any]) -> Line:
    known = {name: data[mime] for mime, name in _FORMATS.items() if mime in data}
    text = known.get("text", "")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        known["text"] = text[1:-1]  # E2B gives a string without its quotes
    return known | {"extra": {mime: data[mime] for mime in data if mime not in _FORMATS}}
