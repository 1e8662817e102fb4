"""The official MCP client, with each request going to the next replica."""

import asyncio

from support.mcp import call, connect
from support.server import OTHER_TOKEN, TOKEN, mcp_connection

COUNT = "n = globals().get('n', 0) + 1; n"
SLEEP = "x = 1; print('asleep'); import time; time.sleep(200); x = 2"


async def cancel_a_cell(client):
    told = asyncio.Event()

    async def on_progress(progress, total, message):
        if message == "asleep":
            told.set()

    arguments = {"code": SLEEP, "timeout": 300}
    running = asyncio.create_task(
        client.call_tool("run_python", arguments, progress_callback=on_progress)
    )
    await asyncio.wait_for(told.wait(), 120)
    running.cancel()
    assert await call(client, "run_python", code="x") == "1"


async def test_a_connection_outlasts_its_replica_and_ends_when_it_signs_off(make_fleet):
    fleet = await asyncio.to_thread(make_fleet)
    async with connect(fleet) as client:
        assert [await call(client, "run_python", code=COUNT) for _ in "123"] == ["1", "2", "3"]
        await call(client, "write_file", path="f", content="text")
        await cancel_a_cell(client)
        await asyncio.to_thread(fleet.stop_owner)
        assert await call(client, "read_file", path="f") == "text"
        assert await call(client, "run_python", code=COUNT) == "4"
    assert fleet.http.get("/v1/sessions?asleep=true").json()["sessions"] == []


async def test_named_conversations_work_in_both_eras_and_an_id_is_one_tokens(make_fleet):
    fleet = await asyncio.to_thread(make_fleet, 2, session_header="X-Chat")
    for n, mode in enumerate(("legacy", "2026-07-28"), 1):
        async with connect(fleet, headers={"X-Chat": "chat"}, mode=mode) as client:
            assert await call(client, "run_python", code=COUNT) == str(n)
            await cancel_a_cell(client)
            await cancel_a_cell(client)
    assert fleet.leased() == 1

    headers, ping = (
        mcp_connection(fleet.http).headers,
        {"jsonrpc": "2.0", "id": 1, "method": "ping"},
    )
    made_up = headers | {"Mcp-Session-Id": "0" * 64}
    for replica in fleet.replicas:
        for token, sent, status in [
            (TOKEN, headers, 200),
            (OTHER_TOKEN, headers, 404),
            (TOKEN, made_up, 404),
        ]:
            with replica.client(token) as http:
                assert http.post("/mcp", json=ping, headers=sent).status_code == status


async def test_first_calls_that_race_on_replicas_that_disagree_each_run_once(
    make_fleet, monkeypatch
):
    fleet = await asyncio.to_thread(make_fleet)
    monkeypatch.setattr("kernelpool.server.replicas.peers.Peers.place", lambda *_: None)
    async with connect(fleet) as client:
        counts = await asyncio.gather(*(call(client, "run_python", code=COUNT) for _ in "123456"))
        assert (sorted(counts), fleet.leased()) == (list("123456"), 1)
