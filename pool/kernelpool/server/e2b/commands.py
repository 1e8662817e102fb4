"""`commands.run`, over Connect's JSON protocol.

A command is a silent cell, so it has a cell's turn, deadline and caps. As on E2B, it goes on when
its client hangs up.
"""

import asyncio
import base64
import itertools
import posixpath
import struct
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from pydantic import BaseModel, Field

from ...relay import OutputSink, Running, relay
from ...result import Output, Result
from ...session.execution.cell import Cell
from ...spec import WORKSPACE
from ...text import one_line
from ...wire import to_json
from ..parsing import parse
from ..problems import EXPECTED, RETRY_SOON, Problem, problem_of
from ..v1.streams import StreamedResponse
from .files import at_home
from .sandboxes import Sandbox, Text, Variables, addressed, answer_of, call_inside, unsupported

router = APIRouter(prefix="/process.Process")

MAX_COMMANDS = 64  # running or waiting, in one sandbox
MAX_START_BYTES = 2**20
_ENVELOPE = struct.Struct(">BI")  # flags, and the length of the JSON that follows
_LAST = 2
# Handles, not the sandbox's own pids: a command has none until its turn comes.
_pids = itertools.count(100_000)


class Process(BaseModel):
    cmd: Annotated[Text, Field(min_length=1)]
    args: list[Text] = []
    envs: Variables = {}
    cwd: Text = ""


class Start(BaseModel):
    process: Process
    pty: Any = None
    stdin: bool = False


class Selector(BaseModel):
    pid: int


class Signal(BaseModel):
    process: Selector


@router.post("/Start")
async def start(
    request: Request,
    connect_timeout_ms: Annotated[int | None, Header(ge=0, lt=10**10)] = None,
) -> Response:
    wanted, sandbox = parse(Start, _unwrap(await request.body())), addressed(request)
    if wanted.pty is not None or wanted.stdin:
        raise unsupported("terminals or a command's stdin", "Redirect its input from a file.")
    if len(sandbox.commands) >= MAX_COMMANDS:
        message = f"{MAX_COMMANDS} commands are waiting in this sandbox. Let some end first"
        raise Problem(429, message, headers=RETRY_SOON)
    command = _Command(sandbox, wanted.process, (connect_timeout_ms or 0) / 1000)
    return StreamedResponse(
        lambda write: relay(command.start, lambda message: write(_wrap(message))),
        "application/connect+json",
    )


@router.post("/List")
async def list_commands(request: Request) -> Any:
    commands = addressed(request).commands
    return {"processes": [{"pid": pid, "config": config} for pid, (config, _) in commands.items()]}


@router.post("/SendSignal")
async def kill(request: Request, wanted: Signal) -> Any:
    if not (found := addressed(request).commands.get(wanted.process.pid)):
        raise Problem(404, "No command with this pid is running.")
    found[1].halt()
    return {}


def _unwrap(body: bytes) -> bytes:
    if len(body) > MAX_START_BYTES:
        raise Problem(400, "The command is over 1 MiB. Write it to a file, and run that.")
    size = len(body) - _ENVELOPE.size
    if size < 0 or _ENVELOPE.unpack_from(body) != (0, size):
        raise Problem(400, "The body must be one uncompressed Connect message, as JSON.")
    return body[_ENVELOPE.size :]


def _wrap(message: dict[str, Any]) -> bytes:
    body = to_json(message)
    return _ENVELOPE.pack(0 if "event" in message else _LAST, len(body)) + body


class _Command:
    def __init__(self, sandbox: Sandbox, process: Process, seconds: float) -> None:
        self._sandbox, self._seconds, self._pid = sandbox, seconds, next(_pids)
        argv, folder = [process.cmd, *process.args], posixpath.join(WORKSPACE, at_home(process.cwd))
        note = f"# Command: {one_line(argv[-1])}"  # for the session's notebook
        request = call_inside("run", argv, process.envs, folder, note=note)
        # "interrupt": a slow command should not cost the variables.
        timeout = sandbox.session.settings.timeout
        self._cell = Cell(request, timeout, on_timeout="interrupt")
        sandbox.commands[self._pid] = (process.model_dump(exclude_defaults=True), self._cell)

    def start(self, send: OutputSink | None) -> Running[None]:
        assert send
        self._send: OutputSink = send
        send({"event": {"start": {"pid": self._pid}}})
        return Running(self._sandbox.tasks.spawn(self._run()), abandon=lambda: None)

    async def _run(self) -> None:
        sandbox, seconds, loop = self._sandbox, self._seconds, asyncio.get_running_loop()
        clock = loop.call_later(seconds, self._cell.halt) if seconds else None
        try:
            async with sandbox.turn:
                await sandbox.set_variables({})
                result = await sandbox.session.request(self._cell, self._on_output)
            sandbox.session.check_open()
            self._conclude(result, overdue=bool(clock and loop.time() >= clock.when()))
        except EXPECTED as error:
            problem = problem_of(error)
            if problem.status_code == 410:
                self._fail("unavailable", f"The sandbox was not found. {problem.message}")
            else:
                self._fail("aborted", problem.message)
        finally:
            if clock:
                clock.cancel()
            del sandbox.commands[self._pid]

    def _conclude(self, result: Result, overdue: bool) -> None:
        if result.status == "timeout":
            limit = self._sandbox.session.settings.timeout
            message = f"The command reached the service's {limit:g} s limit (serve --timeout)"
            return self._fail("deadline_exceeded", message)
        if overdue and self._cell.halted:
            return self._fail("deadline_exceeded", "The command was stopped at its timeout")
        if result.notice and (result.status != "interrupted" or result.state != "kept"):
            self._print("stderr", f"[kernelpool] {result.notice}\n")
        if (code := answer_of(self._cell)) is None:
            code = result.exit_code or 1
        end = {"exitCode": code, "exited": True, "status": f"exit status {code}"}
        self._send({"event": {"end": end | ({"error": end["status"]} if code else {})}})
        return self._send({})

    def _on_output(self, output: Output) -> None:
        if output["output_type"] == "stream":
            self._print(output["name"], output["text"])

    def _print(self, stream: str, text: str) -> None:
        self._send({"event": {"data": {stream: base64.b64encode(text.encode()).decode()}}})

    def _fail(self, code: str, message: str) -> None:
        self._send({"error": {"code": code, "message": message}})
