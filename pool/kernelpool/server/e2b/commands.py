"""`sandbox.commands`, on the session's processes. As on E2B, one goes on if its client hangs up."""

import base64
from collections.abc import AsyncGenerator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from pydantic import Base64Bytes, BaseModel, Field

from ...arguments import CommandArguments
from ...session.execution.process import LocalProcess
from ..frontend import while_connected
from ..parsing import parse
from ..problems import Problem
from . import rpc
from .errors import unsupported
from .files import at_home
from .sandbox import FOREVER, Sandbox
from .sandboxes import Text, Variables, addressed

router = APIRouter(prefix="/process.Process", route_class=rpc.Route)

_SIGNALS = {"SIGNAL_SIGKILL": 9, "SIGNAL_SIGTERM": 15}


class Command(BaseModel):
    cmd: Annotated[Text, Field(min_length=1)]
    args: list[Text] = []
    envs: Variables = {}
    cwd: Text = ""


class Start(BaseModel):
    process: Command
    pty: Any = None
    stdin: bool = False


class Selector(BaseModel):
    pid: int


class Selected(BaseModel):
    process: Selector

    def find(self, sandbox: Sandbox) -> LocalProcess:
        for process in sandbox.session.processes.list():
            if process.running and process.pid == self.process.pid:
                return process
        raise Problem(404, f"No command with the pid {self.process.pid} is running.")


class Signal(Selected):
    signal: str = "SIGNAL_SIGKILL"


class Input(BaseModel):
    stdin: Base64Bytes


class Data(BaseModel):
    input: Input


class SendInput(Selected, Data):
    pass


class StreamInput(BaseModel):
    start: Selected | None = None
    data: Data | None = None


@router.post("/Start")
async def start(
    request: Request,
    connect_timeout_ms: Annotated[int, Header(ge=0, lt=10**10)] = 0,
) -> Response:
    wanted, sandbox = parse(Start, await rpc.one_message(request)), await addressed(request)
    if wanted.pty is not None:
        raise unsupported("terminals", "Use commands.run(stdin=True).")
    command = wanted.process
    arguments = CommandArguments(
        [command.cmd, *command.args],
        stdin=None if wanted.stdin else b"",
        cwd=at_home(command.cwd) or None,
        env=command.envs,
        timeout=sandbox.tenant.cap_timeout(connect_timeout_ms / 1000 or FOREVER),
    )
    try:
        process = await sandbox.session.spawn(arguments)
    except (FileNotFoundError, NotADirectoryError) as error:  # of its `cwd`
        raise Problem(400, str(error)) from None
    return rpc.event_stream(_events(sandbox, process, 0))


@router.post("/Connect")
async def connect(request: Request) -> Response:
    wanted, sandbox = parse(Selected, await rpc.one_message(request)), await addressed(request)
    process = wanted.find(sandbox)
    return rpc.event_stream(_events(sandbox, process, process.offset))


async def _events(
    sandbox: Sandbox, process: LocalProcess, since: int
) -> AsyncGenerator[object, None]:
    session = sandbox.session
    yield {"start": {"pid": process.pid}}
    async for chunk in process.chunks(since):
        yield _data(chunk.stream, chunk.data)
    result = await process.ended()
    session.check_open()
    if result.status == "timeout":
        seconds = process.arguments.timeout
        whose = (
            "the tenant's max_timeout" if seconds == sandbox.tenant.max_timeout else "its timeout"
        )
        raise Problem(504, f"The command was stopped at {whose}, {seconds:g} s")
    if result.status == "interrupted" and sandbox.paused:
        raise Problem(410, "It was paused, which ends its commands")
    if result.notice and result.status not in ("ok", "error") and not process.halted:
        yield _data("stderr", f"[kernelpool] {result.notice}\n".encode())
    code = result.exit_code
    end = {"exitCode": code, "exited": True, "status": f"exit status {code}"}
    yield {"end": end | ({"error": end["status"]} if code else {})}


def _data(stream: str, data: bytes) -> dict[str, Any]:
    return {"data": {stream: base64.b64encode(data).decode()}}


@router.post("/List")
async def list_commands(request: Request) -> Any:
    processes = (await addressed(request)).session.processes.list()
    return {"processes": [_describe(process) for process in processes if process.running]}


def _describe(process: LocalProcess) -> dict[str, Any]:
    given = process.arguments
    cmd, *args = ["bash", "-c", given.command] if isinstance(given.command, str) else given.command
    config = {"cmd": cmd, "args": args, "envs": given.env, "cwd": given.cwd}
    return {"pid": process.pid, "config": config}


@router.post("/SendSignal")
async def send_signal(request: Request, wanted: Signal) -> Any:
    if wanted.signal not in _SIGNALS:
        raise unsupported(f"the signal {wanted.signal!r:.40}")
    await wanted.find(await addressed(request)).kill(_SIGNALS[wanted.signal])
    return {}


@router.post("/SendInput")
async def send_input(request: Request, wanted: SendInput) -> Any:
    process = wanted.find(await addressed(request))
    await while_connected(request, _write(process, wanted.input.stdin))
    return {}


@router.post("/StreamInput")
async def stream_input(request: Request) -> Response:
    sandbox, process = await addressed(request), None
    async for message in rpc.messages(request):
        wanted = parse(StreamInput, message)
        process = wanted.start.find(sandbox) if wanted.start else process
        if not process:
            raise Problem(400, "The stream must begin with `start`.")
        if wanted.data:
            await _write(process, wanted.data.input.stdin)
    return rpc.one_reply({})


async def _write(process: LocalProcess, data: bytes) -> None:
    try:
        await process.write(data)
    except BrokenPipeError:
        raise Problem(400, "The command's stdin is closed. Start it with stdin=True.") from None


@router.post("/CloseStdin")
async def close_stdin(request: Request, wanted: Selected) -> Any:
    await wanted.find(await addressed(request)).close_stdin()
    return {}
