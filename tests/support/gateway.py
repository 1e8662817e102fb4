"""The Kernel Gateway's clients, on a test's service."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import uuid

import httpx
from autogen_core import CancellationToken
from autogen_core.code_executor import CodeBlock
from autogen_ext.code_executors.docker_jupyter import DockerJupyterCodeExecutor
from autogen_ext.code_executors.docker_jupyter._jupyter_server import JupyterConnectionInfo
from websockets.sync.client import connect

from .server import TOKEN
from .waiting import eventually


def executor(server, folder):
    address = JupyterConnectionInfo("127.0.0.1", False, server.port, TOKEN)
    return DockerJupyterCodeExecutor(address, output_dir=folder)


async def execute(executor, code):
    return await executor.execute_code_blocks([CodeBlock(code, "python")], CancellationToken())


def channels(port, id, token=TOKEN, **options):
    url = f"ws://127.0.0.1:{port}/api/kernels/{id}/channels?token={token}"
    return connect(url, proxy=None, max_size=None, open_timeout=60, close_timeout=1, **options)


def send(websocket, kind, channel="shell", **content):
    header = {"msg_id": uuid.uuid4().hex, "msg_type": kind, "session": "test", "version": "5.3"}
    empty = {"parent_header": {}, "metadata": {}, "buffers": []}
    websocket.send(json.dumps({"header": header, "channel": channel, "content": content} | empty))
    return header["msg_id"]


def until(websocket, kind):
    while (message := json.loads(websocket.recv(60)))["msg_type"] != kind:
        pass
    return message["content"]


def value(websocket, code):
    send(websocket, "execute_request", code=code)
    found = until(websocket, "execute_result")["data"]["text/plain"]
    until(websocket, "execute_reply")
    return found


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def jupyter_server(gateway, folder):
    """Its kernels are the gateway's: nothing runs on this side."""
    places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR")
    env = os.environ | dict.fromkeys(places, str(folder)) | {"JUPYTER_GATEWAY_AUTH_TOKEN": TOKEN}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "jupyter_server", f"--gateway-url={gateway.url}"]
    command += ["--ip=127.0.0.1", f"--port={port}", "--port-retries=0", "--allow-root"]
    command += ["--IdentityProvider.token=jupyter", "--ServerApp.terminals_enabled=False"]
    options = {"headers": {"Authorization": "token jupyter"}, "timeout": 60, "trust_env": False}
    with (
        subprocess.Popen(command, env=env, cwd=folder) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as http,
    ):
        try:
            eventually(lambda: process.poll() is not None or is_listening(port))
            assert process.poll() is None
            yield http, port
        finally:
            process.terminate()
