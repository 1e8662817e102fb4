"""One `kill -9`, while a cell runs for a client of each of MCP, E2B and the Kernel Gateway."""

import asyncio
import contextlib

import e2b
import httpx
import pytest
from e2b_code_interpreter import AsyncSandbox
from mcp import MCPError
from websockets.exceptions import ConnectionClosed

from support.balancer import balancer
from support.gateway import channels, send, until, value
from support.mcp import call, connect
from support.s3 import free_port
from support.server import TOKEN, Command
from support.waiting import eventually_async

SLEEP = "open('log', 'a').write('once'); import time; time.sleep(200)"
SHOW = "x, open('log').read()"
KEPT = "(1, 'once')"
NOTICE = "stopped without saving this session"


async def test_each_conversation_goes_on_with_a_notice_and_no_cell_runs_twice(
    bucket, make_replica, point_at, tmp_path
):
    port = free_port()
    flags = [f"--store={bucket}", f"--token={TOKEN}", f"--advertise-url=http://127.0.0.1:{port}"]
    async with contextlib.AsyncExitStack() as stack:
        doomed = stack.enter_context(Command(tmp_path, *flags, "--checkpoints", port=port))
        survivor = make_replica()
        front = stack.enter_context(balancer(tmp_path, [survivor, doomed]))
        point_at(front)
        # Each is made on the one that is killed, and then used through the other.
        http, json = front.http, {"timeout": 1000}
        id = http.post(f"{doomed.url}/sandboxes", json=json).json()["sandboxID"]
        kernel = http.post(f"{doomed.url}/api/kernels").json()
        chat = key_placed_elsewhere(survivor, http)
        client = await stack.enter_async_context(
            connect(survivor, query=f"?session={chat}", mode="legacy")
        )
        sandbox = await AsyncSandbox.connect(id)
        websocket = stack.enter_context(channels(survivor.port, kernel["id"]))

        await call(client, "run_python", code="x = 1")
        await sandbox.run_code("x = 1")
        value(websocket, "x = 1; x")
        calls = [call(client, "run_python", code=SLEEP), sandbox.run_code(SLEEP)]
        running = list(map(asyncio.create_task, calls))
        send(websocket, "execute_request", code=SLEEP)
        for name in (chat, id, kernel["session"]):
            files = f"/v1/sessions/{name}/files"
            await eventually_async(lambda log=f"{files}/log": http.get(log).text == "once")
            http.put(f"{files}/saved").raise_for_status()  # which saves the log too
        assert survivor.stats().leased == 0
        doomed.process.kill()

        with pytest.raises(MCPError):
            await running[0]
        with pytest.raises(httpx.RemoteProtocolError):  # the stream does not look whole
            await running[1]
        with pytest.raises(ConnectionClosed):
            until(websocket, "never")

        (info,) = await AsyncSandbox.list().next_items()
        assert (info.sandbox_id, info.state) == (id, e2b.SandboxState.RUNNING)
        run = await sandbox.run_code(SHOW)
        assert (run.text, NOTICE in "".join(run.logs.stderr)) == (KEPT, True)
        text = await call(client, "run_python", code=SHOW)
        assert KEPT in text and NOTICE in text
        with channels(front.port, kernel["id"]) as websocket:
            send(websocket, "execute_request", code=SHOW)
            assert until(websocket, "execute_result")["data"]["text/plain"] == KEPT
            assert NOTICE in until(websocket, "stream")["text"]


def key_placed_elsewhere(survivor, http):
    """Keys are placed by their hash."""
    for key in (f"chat-{n}" for n in range(40)):
        http.post("/v1/sessions", json={"key": key}).raise_for_status()
        if not survivor.stats().leased:
            return key
        http.delete(f"/v1/sessions/{key}").raise_for_status()
    raise AssertionError("no key is placed on the other replica")
