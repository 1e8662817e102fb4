"""AutoGen's executor, a real Jupyter Server in gateway mode, and a bare websocket."""

import json
import socket

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from support.gateway import channels, execute, executor, jupyter_server, send, until, value
from support.server import OTHER_TOKEN, TOKEN, Server
from support.waiting import eventually


@pytest.fixture
def kernel(server):
    id = server.http.post("/api/kernels").json()["id"]
    yield id
    server.http.delete(f"/api/kernels/{id}")


async def test_autogen_runs_a_conversation(server, tmp_path):
    async with executor(server, tmp_path) as agent:
        assert (await execute(agent, "x = 6")).exit_code == 0
        failed = await execute(agent, "x / 0")
        assert failed.exit_code == 1
        assert "ZeroDivisionError" in failed.output
        assert (await execute(agent, "print(x * 7)")).output.split() == ["42"]
        plot = await execute(agent, "import matplotlib.pyplot as plt; plt.plot([1, 2]);")
        assert plot.output_files[0].read_bytes().startswith(b"\x89PNG")
        flood = await execute(agent, "print('\\1' * 10**7, 'end')")  # six bytes each, as JSON
        assert "bytes cut" in flood.output
        assert "end" in flood.output
        assert "Out of memory" in (await execute(agent, "b'x' * 2**30")).output
        await execute(agent, "x = 1")
        await agent.restart()
        assert "NameError" in (await execute(agent, "x")).output


async def test_the_deadline_and_the_size_of_the_pool_hold(small_server, tmp_path):
    async with executor(small_server, tmp_path) as agent:
        busy = small_server.http.post("/api/kernels", json={})
        assert (busy.status_code, busy.headers["retry-after"]) == (429, "1")
        late = await execute(agent, "while True: pass")
        assert late.exit_code == 1
        assert "Timeout" in late.output
        assert (await execute(agent, "1 + 1")).output.endswith("2")


def test_another_language_of_the_image_is_a_kernel_spec(server):
    assert list(server.http.get("/api/kernelspecs").json()["kernelspecs"]) == ["python3", "bash"]
    model = server.http.post("/api/kernels", json={"name": "bash"}).json()
    with channels(server.port, model["id"]) as websocket:
        send(websocket, "kernel_info_request")
        assert until(websocket, "kernel_info_reply")["language_info"]["name"] == model["name"]
        send(websocket, "execute_request", code="x=6; echo started; sleep 987")
        until(websocket, "stream")
        server.http.post(f"/api/kernels/{model['id']}/interrupt")
        until(websocket, "execute_reply")
        send(websocket, "execute_request", code="echo $((x * 7))")
        assert until(websocket, "stream")["text"] == "42\n"
    server.http.delete(f"/api/kernels/{model['id']}")


def test_jupyter_server_uses_it_as_its_gateway(server, tmp_path):
    with jupyter_server(server, tmp_path) as (http, port):
        specs = http.get("/api/kernelspecs").json()["kernelspecs"]
        assert specs["python3"]["spec"]["display_name"] == "Python 3 (kernelpool)"
        wanted = {"path": "a.ipynb", "type": "notebook", "kernel": {"name": "python3"}}
        id = http.post("/api/sessions", json=wanted).json()["kernel"]["id"]
        with channels(port, id, "jupyter") as websocket:
            assert value(websocket, "import os; x = 1; os.getuid()") == "10001"
            assert [model["connections"] for model in http.get("/api/kernels").json()] == [1]

            send(websocket, "execute_request", code="input('who?')", allow_stdin=True)
            assert until(websocket, "input_request")["prompt"] == "who?"
            send(websocket, "input_reply", "stdin", value="me")
            assert until(websocket, "execute_result")["data"]["text/plain"] == "'me'"

            code = "import comm; comm.create_comm(target_name='t', buffers=[b'\\xff']); 5"
            assert value(websocket, code) == "5"

            send(websocket, "execute_request", code="print(1); import time; time.sleep(50)")
            until(websocket, "stream")
            assert http.post(f"/api/kernels/{id}/interrupt").status_code == 204
            assert until(websocket, "execute_reply")["ename"] == "KeyboardInterrupt"
            assert value(websocket, "x") == "1"

            assert http.post(f"/api/kernels/{id}/restart").status_code == 200
            assert value(websocket, "'x' in globals()") == "False"
        assert http.delete(f"/api/kernels/{id}").status_code == 204
        assert server.stats().leased == 0


def test_a_kernel_is_its_tokens_alone(server, kernel):
    path = f"/api/kernels/{kernel}"
    routes = [("GET", ""), ("DELETE", ""), ("POST", "/restart"), ("POST", "/interrupt")]
    for token, status in ((None, 401), (OTHER_TOKEN, 404)):
        with server.client(token) as http:
            assert {http.request(how, path + tail).status_code for how, tail in routes} == {status}
            listed = http.get("/api/kernels")
            assert listed.json() == [] if token else listed.status_code == 401
        with pytest.raises(InvalidStatus, match=str(status)), channels(server.port, kernel, token):
            pass
    with (
        pytest.raises(InvalidStatus, match="403"),
        channels(server.port, kernel, origin="http://elsewhere.invalid"),
    ):
        pass
    name = server.http.get(path).json()["session"]
    server.http.put(f"/v1/sessions/{name}/files/note", content=b"hi").raise_for_status()
    with channels(server.port, kernel) as websocket:
        assert value(websocket, "open('note').read()") == "'hi'"


def test_bad_input_gets_a_cause_and_the_kernel_lives(server, kernel):
    for body in (b"{", b"[]", b"\xff", b"[" * 10**5, b'{"name": 1}', b'{"name": "ir"}'):
        reply = server.http.post("/api/kernels", content=body)
        assert reply.status_code in (400, 404)
        assert reply.json()["message"]
    header = '{"header": {"msg_type": "execute_request"}, "channel": %s}'
    for frame in ("", "{", "[]", "{}", b"\xff", "[" * 10**5, header % '"iopub"', header % "[1]"):
        with channels(server.port, kernel) as websocket:
            websocket.send(frame)
            with pytest.raises(ConnectionClosed) as caught:
                until(websocket, "never")
            assert caught.value.rcvd.code == 1007
            assert caught.value.rcvd.reason
    with channels(server.port, kernel) as websocket:
        send(websocket, "execute_request", code=None)
        assert "needs `code`" in until(websocket, "execute_reply")["evalue"]
        assert value(websocket, "len('\ud800')") == "1"


def test_a_client_that_stops_reading_is_dropped_and_holds_up_nobody(server, kernel):
    def connections():
        return server.http.get(f"/api/kernels/{kernel}").json()["connections"]

    code = "for _ in range(15): display({'text/html': 'x' * 2**20}, raw=True)\n1"
    with channels(server.port, kernel, max_queue=1), channels(server.port, kernel) as lively:
        assert connections() == 2
        for _ in range(5):
            assert value(lively, code) == "1"
        eventually(lambda: connections() == 1)
        assert value(lively, "2") == "2"


def test_a_cell_outlives_its_websocket_and_an_idle_kernel_ends(pool_options):
    with Server(**pool_options | {"idle_timeout": 3, "warm": 0}) as server:
        id = server.http.post("/api/kernels").json()["id"]
        with channels(server.port, id) as websocket:
            send(websocket, "execute_request", code="print(); import time; time.sleep(0.3); x = 1")
            until(websocket, "stream")
        with channels(server.port, id) as websocket:
            assert value(websocket, "x") == "1"
            last = [json.loads(frame) for frame in websocket][-1]
            assert last["content"] == {"execution_state": "dead"}
        assert server.http.get(f"/api/kernels/{id}").status_code == 404
        assert server.stats().leased == 0


async def test_autogen_gets_no_line_cut_in_two(server, tmp_path, monkeypatch):
    monkeypatch.setattr("kernelpool.server.lines.HOLD_SECONDS", 600)
    async with executor(server, tmp_path) as agent:
        code = "for n in range(5000): print('row', n, 'of many')\nprint('no newline', end='')"
        lines = [line for line in (await execute(agent, code)).output.split("\n") if line]
    assert lines == [*(f"row {n} of many" for n in range(5000)), "no newline"]


def test_unfinished_line_still_arrives_and_keeps_its_place(server, kernel):
    code = (
        "import os, time; print('a\\nb', end='')\n"
        "while not os.path.exists('go'): time.sleep(0.01)\n"
        "print('c', end=''); 1"
    )
    name = server.http.get(f"/api/kernels/{kernel}").json()["session"]
    with channels(server.port, kernel) as websocket:
        send(websocket, "execute_request", code=code)
        assert [until(websocket, "stream")["text"] for _ in "ab"] == ["a\n", "b"]
        server.http.put(f"/v1/sessions/{name}/files/go")
        assert until(websocket, "stream")["text"] == "c"
        assert until(websocket, "execute_result")


def test_client_that_leaves_pings_unanswered_keeps_its_websocket(pool_options, monkeypatch):
    monkeypatch.setattr("kernelpool.server.runner.PING_SECONDS", 0.01)
    with Server(**pool_options | {"warm": 0}) as server:
        id = server.http.post("/api/kernels").json()["id"]
        with socket.create_connection(("127.0.0.1", server.port), timeout=10) as raw:
            raw.sendall(
                f"GET /api/kernels/{id}/channels?token={TOKEN} HTTP/1.1\r\nHost: localhost\r\n"
                "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
                f"Sec-WebSocket-Key: {'A' * 22}==\r\n\r\n".encode()
            )
            received = b""
            while received.count(b"\x89\x04") < 3:  # a server that awaits a pong sends one ping
                piece = raw.recv(65536)
                assert piece
                received += piece
