"""Each way to run a cell, as a function that returns when the whole result is in."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import kernelpool
from kernelpool.backends.profiles import seccomp_profile

Run = Callable[[str], object]

_TOKEN = secrets.token_hex(16)
NO_SNAPSHOT = "no snapshot"
# A short preload, as one would choose where every sandbox has to import it.
WITHOUT_SNAPSHOT = {"snapshot": False, "preload": ("numpy", "pandas", "matplotlib.pyplot")}


def checked(session: Any) -> Callable[[str], kernelpool.Result]:
    def run(code: str) -> kernelpool.Result:
        result: kernelpool.Result = session.run(code)
        assert result.ok, result.to_text()
        return result

    return run


@functools.cache
def has_runc() -> bool:
    """The embedded backend needs root or delegated cgroups. Without it, its rows are left out."""
    try:
        kernelpool.Pool(backend="oci", warm=0, preload=()).close()
    except kernelpool.BackendError as error:
        print(f"Leaving out runc: {error}", file=sys.stderr)
        return False
    return True


def kinds_of_start() -> dict[str, dict[str, Any]]:
    kinds: dict[str, dict[str, Any]] = {
        "default preload": {"backend": "docker"},
        NO_SNAPSHOT: {"backend": "docker", **WITHOUT_SNAPSHOT},
        "preload=()": {"backend": "docker", "preload": ()},
    }
    if has_runc():
        kinds["preload=(), runc"] = {"backend": "oci", "preload": ()}
    return kinds


@contextlib.contextmanager
def bare_kernel() -> Iterator[Run]:
    from jupyter_client.manager import start_new_kernel

    with tempfile.TemporaryDirectory() as folder:
        # One thread for numerical libraries, as in a sandbox, and none of this user's profile.
        env = os.environ | {"IPYTHONDIR": folder, "OMP_NUM_THREADS": "1"}
        manager, client = start_new_kernel(cwd=folder, env=env, stderr=subprocess.DEVNULL)

        def run(code: str) -> None:
            reply = client.execute_interactive(code, output_hook=lambda message: None)
            assert reply["content"]["status"] == "ok", reply["content"]

        try:
            yield run
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)


@contextlib.contextmanager
def docker_run(image: str) -> Iterator[list[str]]:
    """The start of a `docker run` command with a sandbox's isolation; add the program to it."""
    with tempfile.NamedTemporaryFile("w") as profile:
        profile.write(seccomp_profile())
        profile.flush()
        restrictions = (
            "--network=none --read-only --cap-drop=ALL --security-opt=no-new-privileges "
            "--user=10001:10001 --memory=1g --memory-swap=1g --cpus=1 --pids-limit=128 "
            "--tmpfs=/tmp --log-driver=none --entrypoint="
        )
        seccomp = f"--security-opt=seccomp={profile.name}"
        yield ["docker", "run", "--rm", "-i", *restrictions.split(), seccomp, image]


def one_shot(command: list[str]) -> Run:
    def run(code: str) -> None:
        program = [*command, "python", "-I", "-B", "-c", code]
        subprocess.run(program, check=True, stdin=subprocess.DEVNULL, capture_output=True)

    return run


@contextlib.contextmanager
def server(command: Callable[[int], list[str]], path: str, **env: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command(port), env=os.environ | env, **quiet) as process:
        try:
            while True:
                assert process.poll() is None, f"{command(port)} has exited"
                with contextlib.suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}{path}").close()
                    break
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


@contextlib.contextmanager
def kernel_gateway() -> Iterator[Run]:
    """On loopback, with one websocket that stays open. Its kernel has no sandbox."""
    import websocket

    def command(port: int) -> list[str]:
        options = (f"--KernelGatewayApp.{o}" for o in ("ip=127.0.0.1", f"port={port}"))
        return [sys.executable, "-m", "kernel_gateway", *options]

    with server(command, f"/api?token={_TOKEN}", KG_AUTH_TOKEN=_TOKEN) as port:
        kernels = f"127.0.0.1:{port}/api/kernels"
        with urllib.request.urlopen(f"http://{kernels}?token={_TOKEN}", b"{}") as answer:
            url = f"ws://{kernels}/{json.load(answer)['id']}/channels?token={_TOKEN}"
        channels = websocket.create_connection(url, skip_utf8_validation=True)

        def run(code: str) -> None:
            name = uuid.uuid4().hex
            header = {"msg_id": name, "msg_type": "execute_request", "version": "5.3"}
            request = {"header": header | {"session": "bench"}, "parent_header": {}, "metadata": {}}
            channels.send(json.dumps(request | {"content": {"code": code}, "channel": "shell"}))
            awaited = {"ok", "idle"}
            while awaited:
                # The gateway leaves Nagle's algorithm on, so a delayed ACK would cost it 40 ms.
                channels.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                message = json.loads(channels.recv())
                if message["parent_header"].get("msg_id") == name:
                    content = message["content"]
                    assert content.get("status", "ok") == "ok", content
                    awaited -= {content.get("status"), content.get("execution_state")}

        with contextlib.closing(channels):
            yield run


@contextlib.contextmanager
def service(*flags: str, **env: str) -> Iterator[kernelpool.Pool]:
    """A client of `kernelpool serve`. A flag may hold `{port}`."""

    def command(port: int) -> list[str]:
        given = (flag.format(port=port) for flag in ("--port={port}", "--warm=0", *flags))
        return [sys.executable, "-m", "kernelpool", "serve", *given]

    with (
        server(command, "/readyz", KERNELPOOL_TOKEN=_TOKEN, **env) as port,
        kernelpool.connect(f"http://127.0.0.1:{port}", token=_TOKEN) as pool,
    ):
        yield pool


@contextlib.contextmanager
def llm_sandbox(image: str) -> Iterator[tuple[Run, Any]]:
    """Its stateful session on our image, with nothing to install and its polls 50 times as often.

    The container comes too, so that it can be paused while the others are measured.
    """
    from llm_sandbox import InteractiveSandboxSession

    session = InteractiveSandboxSession(
        image=image,
        keep_template=True,
        skip_environment_setup=True,
        runtime_configs={
            "network_mode": "none",
            "command": "sleep infinity",
            "stop_signal": "KILL",
        },
    )
    session.settings.poll_interval = 0.002
    session._python_exec_path = "python"
    session._pip_exec_path = "true"

    def run(code: str) -> None:
        output = session.run(code)
        assert output.exit_code == 0, output.stderr

    with session:
        yield run, session.container
