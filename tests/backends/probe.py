"""Small programs to run as a sandbox's first process, in place of the guest."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Awaitable, Callable
from typing import Any

from kernelpool.backends import Backend, Ending, Engine, Sandbox

# Each line in is code; each line out is its last expression, or the name of the errno it raised.
EVALUATE = """
import ast, ctypes, errno, json, os, resource, socket, subprocess, sys, threading, time
for line in sys.stdin:
    *body, last = ast.parse(json.loads(line)).body
    try:
        exec(compile(ast.Module(body, []), "probe", "exec"))
        answer = eval(compile(ast.Expression(last.value), "probe", "eval"))
    except OSError as error:
        answer = errno.errorcode[error.errno]
    print(json.dumps(answer, default=repr), flush=True)
"""

Opener = Callable[..., Awaitable["Rig"]]


def python(code: str) -> tuple[str, ...]:
    return ("python", "-I", "-B", "-c", textwrap.dedent(code))


async def ask(sandbox: Sandbox, code: str) -> Any:
    """The value of `code` in a sandbox that runs EVALUATE. EOFError if it died instead."""
    sandbox.write(json.dumps(textwrap.dedent(code)).encode() + b"\n")
    line = b""
    while not line.endswith(b"\n"):
        if not (data := await sandbox.read()):
            raise EOFError
        line += data
    return json.loads(line)


async def read_exactly(sandbox: Sandbox, size: int) -> bytes:
    received = bytearray()
    while len(received) < size:
        data = await sandbox.read()
        assert data, f"the stream ended after {len(received)} bytes"
        received += data
    return bytes(received)


class Rig:
    """An open backend, which destroys at the end the sandboxes that the test has not."""

    def __init__(self, backend: Backend, engine: Engine) -> None:
        self.backend = backend
        self.engine = engine
        self.live: list[Sandbox] = []

    async def start(self, *, full_share: bool = False) -> Sandbox:
        self.live.append(sandbox := await self.backend.start(full_share=full_share))
        return sandbox

    async def destroy(self, sandbox: Sandbox) -> Ending:
        self.live.remove(sandbox)
        return await sandbox.destroy()
