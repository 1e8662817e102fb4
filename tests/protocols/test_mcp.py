"""The official client, on both transports."""

import asyncio
import base64
import contextlib
import io
import json
import os
import subprocess
import sys

import docker
import pytest
from mcp import Client, MCPError, StdioServerParameters
from PIL import Image

from kernelpool.server.mcp.images import header_of
from support.mcp import call, connect
from support.server import OTHER_TOKEN, TOKEN, Server
from support.waiting import eventually_async

NEWEST = "2026-07-28"
STDIO = [sys.executable, "-m", "kernelpool", "mcp", "--preload", "none", "--warm", "0"]
ACCEPT = {"Accept": "application/json, text/event-stream"}
INITIALIZE = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}
SLEEP = "open('started', 'w').close(); import time; time.sleep(50)"


def spawn(**env):
    return Client(StdioServerParameters(command=STDIO[0], args=STDIO[1:], env=os.environ | env))


def request(tool, id=2, **arguments):
    params = {"name": tool, "arguments": arguments}
    return {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}


async def until_started(client):
    while "started" not in await call(client, "list_files"):
        await asyncio.sleep(0.02)


async def converse(client):
    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert " ".join(tools) == "run_python read_file write_file list_files reset run_shell"
    assert tools["run_python"].input_schema["required"] == ["code"]
    assert "no network" in tools["run_python"].description
    assert not any(tool.annotations.open_world_hint for tool in tools.values())
    await call(client, "write_file", path="data/é.csv", content="a\n1\n2\n")
    await call(client, "run_python", code="rows = open('data/é.csv').read().split()")
    assert await call(client, "run_python", code="len(rows)") == "3"
    assert "ZeroDivisionError" in await call(client, "run_python", failed=True, code="1 / 0")
    assert await call(client, "read_file", path="/workspace/data/é.csv") == "a\n1\n2\n"
    assert "data/é.csv" in await call(client, "list_files")
    shell = {"command": "wc -l < é.csv; exit 2", "cwd": "data"}
    assert await call(client, "run_shell", failed=True, **shell) == "3\n[exit code 2]"
    assert await call(client, "run_python", code="ls data", language="bash") == "é.csv"
    await call(client, "reset")
    assert await call(client, "list_files") == "(no files)"
    assert "NameError" in await call(client, "run_python", failed=True, code="rows")


async def test_a_conversation_over_http(server):
    async with connect(server) as client:
        description = await asyncio.to_thread(server.call, server.service.pool.describe)
        assert (await client.list_tools()).tools[0].description == description
        assert "pandas" in description
        assert server.stats().leased == 0
        await converse(client)


async def test_a_conversation_over_stdio():
    async with spawn() as client:
        assert client.protocol_version == NEWEST
        await converse(client)
        await follow_progress(client)


async def test_plots_and_image_files_come_as_images(server):
    plot = "import matplotlib.pyplot as plt; plt.plot([1, 3, 2]); plt.savefig('plot.jpg')"
    odd = (
        "import os, base64\n"
        "for data in (b'no picture', b'GIF89a' + bytes([9, 0, 9, 0]) + os.urandom(2**19)):\n"
        "    display({'image/png': base64.b64encode(data).decode()}, raw=True)"
    )
    async with connect(server) as client:
        _, image = (await client.call_tool("run_python", {"code": plot})).content
        assert image.mime_type == "image/png"
        assert base64.b64decode(image.data).startswith(b"\x89PNG")
        _, image = (await client.call_tool("read_file", {"path": "plot.jpg"})).content
        assert image.mime_type == "image/jpeg"
        text, large = (await client.call_tool("run_python", {"code": odd})).content
        assert "1 image not shown" in text.text
        assert large.mime_type == "image/gif"


def sizes_of(result):
    assert len(result.model_dump_json()) < 1_000_000
    return [Image.open(io.BytesIO(base64.b64decode(c.data))).size for c in result.content[1:]]


async def test_large_images_are_scaled_and_a_result_stays_under_a_megabyte(server):
    code = """
import os
from PIL import Image
noise = Image.frombytes('RGB', (700, 700), os.urandom(3 * 700 * 700))
noise.resize((2400, 1200), 0).save('photo.bmp.png', compress_level=1)
display(Image.new('P', (5000, 100)), noise, Image.new('RGBA', (30, 20)), noise, noise)
Image.new('1', (9000, 9000)).save('vast.png')
print('😀' * 9000)
"""
    async with connect(server) as client:
        wide, first, small, *others = sizes_of(await client.call_tool("run_python", {"code": code}))
        assert (wide, small, len(others)) == ((2000, 40), (30, 20), 2)
        assert all(300 < width == height <= 700 for width, height in (first, *others))
        ((width, height),) = sizes_of(
            await client.call_tool("read_file", {"path": "photo.bmp.png"})
        )
        assert 500 < width <= 2000
        assert height == pytest.approx(width / 2, abs=2)
        assert "too little memory" in await call(client, "read_file", failed=True, path="vast.png")
        liar = "import _kernelpool.pictures as p; p.scale = lambda shell, data, **_: {'data': data}"
        text = await call(client, "run_python", code=f"{liar}\nImage.new('L', (2001, 1))")
        assert "1 image not shown: it is too large" in text
        assert await call(client, "run_python", code="noise.size") == "(700, 700)"


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *[(kind, "RGB", {}) for kind in ("png", "gif", "jpeg", "webp")],
        ("jpeg", "L", {"progressive": True, "comment": b"\xff\xc0" * 9}),
        ("webp", "RGB", {"lossless": True}),
        ("webp", "RGBA", {}),
    ],
)
def test_header_gives_the_type_and_the_size_and_a_cut_one_gives_nothing(kind, mode, options):
    Image.new(mode, (2345, 67)).save(file := io.BytesIO(), kind, **options)
    data, header = file.getvalue(), (f"image/{kind}", 2345, 67)
    assert header_of(data) == header
    assert {header_of(data[:size]) for size in range(300)} == {None, header}


async def follow_progress(client):
    """The cell goes on only once the client has been told of its line."""
    seen, told = [], asyncio.Event()

    async def on_progress(progress, total, message):
        seen.append(progress)
        if message == "page 2":
            told.set()

    code = "import os, time\nprint('page 1\\npage 2')\n"
    code += "while not os.path.exists('go'): time.sleep(0.02)\nos.remove('go')"
    running = asyncio.create_task(
        client.call_tool("run_python", {"code": code}, progress_callback=on_progress)
    )
    await asyncio.wait_for(told.wait(), 120)
    await call(client, "write_file", path="go", content="")
    assert (await running).content[0].text.startswith("page 1\npage 2")
    assert seen == sorted(set(seen))


async def test_progress_comes_while_a_cell_runs_in_both_eras(server):
    for mode in ("legacy", NEWEST):
        async with connect(server, query="?session=progress", mode=mode) as client:
            await follow_progress(client)
    server.http.delete("/v1/sessions/progress").raise_for_status()


def test_client_that_takes_only_json_gets_it_although_it_asked_for_progress(server):
    accept = {"Accept": "application/json"}
    opened = server.http.post("/mcp", json=INITIALIZE, headers=accept)
    headers = accept | {"Mcp-Session-Id": opened.headers["mcp-session-id"]}
    body = request("run_python", code="import time; time.sleep(1); 5")
    body["params"]["_meta"] = {"progressToken": 1}
    reply = server.http.post("/mcp", json=body, headers=headers)
    server.http.delete("/mcp", headers=headers).raise_for_status()
    assert reply.json()["result"]["content"][0]["text"] == "5"


async def test_awkward_files_and_arguments_get_a_cause(server):
    make = (
        "open('long', 'w').write('a' + 'é' * 10**6); open(b'\\xff', 'w').close()\n"
        "open('wide', 'w', encoding='utf-16').write('naïve'); open('sparse', 'w').truncate(2**40)"
    )
    async with connect(server) as client:
        await call(client, "run_python", code=make)
        assert "The first 48 KiB" in await call(client, "read_file", path="long")
        assert await call(client, "read_file", path="wide") == "naïve"
        assert "\ufffd" in await call(client, "list_files")
        await call(client, "write_file", path="bin", content="AP8=", encoding="base64")
        assert await call(client, "read_file", path="bin", encoding="base64") == "AP8="
        for tool, arguments, cause in [
            ("read_file", {"path": "bin"}, "binary"),
            ("read_file", {"path": "sparse", "encoding": "base64"}, "over 720 KiB"),
            ("read_file", {"path": "missing"}, "No such file"),
            ("read_file", {"path": "."}, "Is a directory"),
            ("read_file", {"path": "../tmp/x"}, "leaves /workspace"),
            ("write_file", {"path": "x", "content": "?", "encoding": "base64"}, "not base64"),
            ("run_python", {}, "code: Field required"),
            ("run_python", {"code": "1", "seconds": 9}, "seconds"),
            ("run_python", {"code": "1", "timeout": 0}, "timeout"),
            ("run_python", {"code": "1", "timeout": 30_000}, "at most 600"),
        ]:
            assert cause in await call(client, tool, failed=True, **arguments)
        with pytest.raises(MCPError, match="No tool is called"):
            await client.call_tool("shell", {})


async def test_connections_of_one_token_share_nothing(server):
    async with connect(server) as first, connect(server, mode="legacy") as second:
        await call(first, "run_python", code="secret = 1")
        assert "NameError" in await call(second, "run_python", failed=True, code="secret")
        assert await call(first, "run_python", code="secret") == "1"


async def test_the_sessionless_protocol_needs_a_named_conversation(server):
    async with connect(server, mode=NEWEST) as client:
        with pytest.raises(MCPError, match=r"session=KEY"):
            await client.call_tool("run_python", {"code": "1"})
    async with connect(server, query="?session=chat") as client:
        assert client.protocol_version == NEWEST
        await call(client, "run_python", code="x = 7")
    async with connect(server, query="?session=chat", mode="legacy") as client:
        assert await call(client, "run_python", code="x") == "7"
    async with connect(server, OTHER_TOKEN, "?session=chat") as client:
        assert "NameError" in await call(client, "run_python", failed=True, code="x")
    assert server.http.post("/v1/sessions/chat/run", json={"code": "x"}).json()["value"] == "7"
    for token in (TOKEN, OTHER_TOKEN):
        with server.client(token) as http:
            http.delete("/v1/sessions/chat").raise_for_status()


@pytest.mark.parametrize("mode", ["legacy", NEWEST])
async def test_a_cancelled_call_stops_its_cell_and_keeps_the_variables(server, mode):
    if mode == NEWEST and sys.version_info < (3, 11):
        pytest.skip("needs mcp 2.4")
    async with connect(server, query="?session=cancel", mode=mode) as client:
        running = asyncio.create_task(call(client, "run_python", code=f"x = 1; {SLEEP}; x = 2"))
        await until_started(client)
        running.cancel()
        assert await call(client, "run_python", code="x") == "1"
    server.http.delete("/v1/sessions/cancel").raise_for_status()


async def test_a_connection_is_its_tokens_alone_and_signing_off_ends_its_cell(server):
    opened = server.http.post("/mcp", json=INITIALIZE, headers=ACCEPT)
    headers = ACCEPT | {"Mcp-Session-Id": opened.headers["mcp-session-id"]}
    body = request("run_python", code=SLEEP)
    running = asyncio.create_task(
        asyncio.to_thread(server.http.post, "/mcp", json=body, headers=headers)
    )
    await eventually_async(lambda: server.stats().leased)
    with server.client(OTHER_TOKEN) as other:
        assert other.post("/mcp", json=request("list_files"), headers=headers).status_code == 404
        assert other.delete("/mcp", headers=headers).status_code == 404
    assert server.stats().leased == 1
    assert server.http.delete("/mcp", headers=headers).status_code == 200
    assert server.stats().leased == 0
    assert (await running).status_code < 500


def test_bad_requests_are_refused(server):
    with server.client() as anonymous:
        for method in ("GET", "POST", "DELETE"):
            assert anonymous.request(method, "/mcp", json=INITIALIZE).status_code == 401
    json_type = ACCEPT | {"Content-Type": "application/json"}
    for version in ({}, {"Mcp-Protocol-Version": NEWEST}):
        for query in ("", "?session=k", "?session=", "/below"):
            for body in (b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"id": NaN}', b'"\\ud800"'):
                reply = server.http.post(f"/mcp{query}", content=body, headers=json_type | version)
                assert 400 <= reply.status_code < 500 or reply.status_code == 202
                assert reply.status_code == 202 or reply.json()["error"]["message"]
        endless = (b" " * 2**20 for _ in range(17))
        reply = server.http.post("/mcp", content=endless, headers=json_type | version)
        assert reply.status_code == 413


async def test_a_full_pool_and_a_deadline_are_told_to_the_model(small_server):
    async with connect(small_server) as first, connect(small_server) as second:
        await call(first, "run_python", code="import time; time.sleep(3.2)", timeout=60)
        assert "3 s" in await call(first, "run_python", failed=True, code="while True: pass")
        refusal = await call(second, "run_python", failed=True, code="1")
        assert "has 1 leased" in refusal and "That is the service's limit" in refusal


def test_stdio_initializes_before_the_pool_is_open_and_leaves_nothing(tmp_path):
    gate = tmp_path / "gate"
    gate.mkdir(0o755)
    setup = "import os, time\nwhile not os.path.exists('/gate/open'): time.sleep(0.05)"
    command = [*STDIO, "--mounts", f"{gate}:/gate", "--setup", setup]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as process:

        def ask(message):
            print(json.dumps(message), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())["result"]

        assert ask(INITIALIZE)["serverInfo"]["name"] == "kernelpool"
        print("not JSON", file=process.stdin)
        (gate / "open").touch()
        code = "import os; os.write(1, b'noise')"
        print(json.dumps(request("run_python", code=code)), file=process.stdin, flush=True)
        lines = (json.loads(line) for line in process.stdout)
        text = next(line for line in lines if line.get("id") == 2)["result"]["content"][0]["text"]
        assert text.startswith("noise")
        assert containers_with(gate)
        process.stdin.close()
        assert list(lines) == []
    assert process.returncode == 0
    assert not containers_with(gate)


def containers_with(folder):
    with contextlib.closing(docker.from_env()) as engine:
        return [found["Id"] for found in engine.api.containers(filters={"volume": str(folder)})]


async def test_stdio_without_an_engine_lists_its_tools_and_says_what_is_wrong(tmp_path):
    async with spawn(DOCKER_HOST=f"unix://{tmp_path}/absent.sock") as client:
        assert "no network" in (await client.list_tools()).tools[0].description
        assert "absent.sock" in await call(client, "run_python", failed=True, code="1")


def test_a_listening_client_does_not_hold_up_the_services_end(small_server, caplog):
    opened = small_server.http.post("/mcp", json=INITIALIZE, headers=ACCEPT)
    headers = ACCEPT | {"Mcp-Session-Id": opened.headers["mcp-session-id"]}
    with small_server.client(TOKEN) as http, http.stream("GET", "/mcp", headers=headers) as stream:
        assert stream.status_code == 200
        small_server.close()
        stream.read()  # which raises if the stream was cut, and not ended
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_allowed_hosts_are_an_open_world_and_no_connection_is_stored(pool_options, tmp_path):
    options = {"warm": 0, "allow_hosts": ["api.invalid"], "store": tmp_path / "store"}
    with Server(**pool_options | options) as server:
        opened = server.http.post("/mcp", json=INITIALIZE, headers=ACCEPT)
        headers = ACCEPT | {"Mcp-Session-Id": opened.headers["mcp-session-id"]}

        def ask(body, query=""):
            return server.http.post(f"/mcp{query}", json=body, headers=headers).json()["result"]

        tools = ask({"jsonrpc": "2.0", "id": 2, "method": "tools/list"})["tools"]
        reaching = [t["name"] for t in tools if t["annotations"]["openWorldHint"]]
        assert reaching == ["run_python", "run_shell"]
        ask(request("write_file", path="a", content="of the connection"))
        ask(request("write_file", path="a", content="of the key"), "?session=chat")
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"of the key" in stored
    assert b"of the connection" not in stored
