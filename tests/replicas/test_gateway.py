"""The Kernel Gateway's clients, with each request going to the next replica."""

import asyncio
import json

import pytest
from websockets.exceptions import ConnectionClosed

from support.gateway import channels, execute, executor, jupyter_server, send, until, value
from support.server import OTHER_TOKEN
from support.waiting import eventually


def listed(replica):
    return [model["id"] for model in replica.http.get("/api/kernels").json()]


async def test_autogen_runs_a_conversation_and_an_idle_kernel_ends(make_fleet, tmp_path):
    fleet = await asyncio.to_thread(make_fleet, 2, idle_timeout=4)
    async with executor(fleet, tmp_path) as agent:
        await execute(agent, "x = 6")
        assert (await execute(agent, "print(x * 7)")).output.split() == ["42"]
        await agent.restart()
        assert "NameError" in (await execute(agent, "x")).output
    assert fleet.leased() == 0

    id = fleet.http.post("/api/kernels").json()["id"]
    with channels(fleet.port, id) as websocket:
        assert [json.loads(frame) for frame in websocket][-1]["content"][
            "execution_state"
        ] == "dead"
    eventually(lambda: fleet.http.get(f"/api/kernels/{id}").status_code == 404)


def test_a_kernel_moves_with_its_language_and_files_and_is_not_reported_dead(make_fleet):
    fleet = make_fleet()
    id = fleet.http.post("/api/kernels", json={"name": "bash"}).json()["id"]
    assert [listed(each) for each in fleet.replicas] == [[id]] * 3
    with channels(fleet.replicas[0].port, id) as websocket:
        send(websocket, "execute_request", code="echo started; sleep 1; echo once >> log")
        until(websocket, "stream")
        fleet.stop_owner()
        assert until(websocket, "execute_reply")["status"] == "ok"
        assert until(websocket, "status") == {"execution_state": "idle"}
        with pytest.raises(ConnectionClosed) as caught:
            until(websocket, "status")
        assert caught.value.rcvd.code == 1012

    assert [listed(each) for each in fleet.replicas] == [[id]] * 2
    assert (fleet.http.get(f"/api/kernels/{id}").json()["name"], fleet.leased()) == ("bash", 0)
    with fleet.replicas[0].client(OTHER_TOKEN) as other:
        assert other.get("/api/kernels").json() == []
        assert other.delete(f"/api/kernels/{id}").status_code == 404
    with channels(fleet.port, id) as websocket:
        send(websocket, "execute_request", code="cat log")
        assert until(websocket, "stream")["text"] == "once\n"
    assert fleet.http.delete(f"/api/kernels/{id}").status_code == 204
    assert [listed(each) for each in fleet.replicas] == [[]] * 2


def test_jupyter_server_connects_again_and_its_notebook_goes_on(make_fleet, tmp_path):
    fleet = make_fleet()
    with jupyter_server(fleet, tmp_path) as (http, port):
        wanted = {"path": "a.ipynb", "type": "notebook", "kernel": {"name": "python3"}}
        id = http.post("/api/sessions", json=wanted).json()["kernel"]["id"]
        with channels(port, id, "jupyter") as websocket:
            send(websocket, "execute_request", code="x = 1; print(); import time; time.sleep(50)")
            until(websocket, "stream")
            assert http.post(f"/api/kernels/{id}/interrupt").status_code == 204
            assert until(websocket, "execute_reply")["ename"] == "KeyboardInterrupt"
            fleet.stop_owner()
            eventually(lambda: [m["connections"] for m in http.get("/api/kernels").json()] == [1])
            assert value(websocket, "x") == "1"
        assert http.delete(f"/api/kernels/{id}").status_code == 204
        assert fleet.leased() == 0
