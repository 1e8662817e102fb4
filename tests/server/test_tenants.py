"""Named tenants in all four protocols: quotas, what each sees, and what each has used."""

import contextlib
import json
import logging
import uuid
from http.client import HTTPConnection

import pytest
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect as open_websocket

from kernelpool import LimitExceeded, Limits, PoolBusy, Profile, connect
from kernelpool.cli import main
from kernelpool.server.logs import JsonLines
from support.cells import LOOP, SEGFAULT
from support.server import TOKEN, Server, mcp_connection

ACME, GLOBEX, OPS = (f"token-of-{name}" for name in ("acme", "globex", "ops"))
TENANTS = {
    "acme": {"tokens": [ACME], "max_sessions": 1, "max_timeout": 1},
    "globex": {"tokens": [GLOBEX], "profiles": ["large"]},
    "ops": {"tokens": [OPS], "operator": True},
}
BURN = """
import time
ballast, until = b'x' * 100_000_000, time.process_time() + 0.3
while time.process_time() < until: pass
"""


@pytest.fixture(scope="module")
def running(pool_options):
    large = Profile(limits=Limits(memory="1g"), warm=0)
    options = {"max_sessions": 2, "lease_timeout": 0, "profiles": {"large": large}}
    options |= {"on_timeout": "interrupt"}
    with Server([TOKEN], tenants=TENANTS, **pool_options | options) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    for session in running.call(running.service.pool.sessions):
        running.call(session.close)


@pytest.fixture
def log(caplog):
    """The service's lines, as it writes them."""
    caplog.set_level(logging.DEBUG, "kernelpool")
    caplog.handler.setFormatter(JsonLines())
    yield lambda event: [
        line for line in map(json.loads, caplog.text.splitlines()) if line["event"] == event
    ]


def metrics(server, token):
    with server.client(token) as http:
        families = text_string_to_metric_families(http.get("/metrics").text)
    return {
        (sample.name.removeprefix("kernelpool_"), sample.labels.get("tenant")): sample.value
        for family in families
        for sample in family.samples
    }


def test_quota_holds_in_every_protocol_and_the_refusal_says_whose_it_is(server):
    with connect(server.url, token=ACME) as acme, server.client(ACME) as http:
        held = acme.lease("chat")
        with pytest.raises(PoolBusy, match=r"tenant 'acme'") as refused:
            held.fork()
        assert (refused.value.limit, refused.value.max_sessions) == ("tenant", 1)
        for path, body in [("/v1/run", {"code": "1"}), ("/api/kernels", {}), ("/sandboxes", {})]:
            reply = http.post(path, json=body)
            assert (reply.status_code, "tenant 'acme'" in reply.text) == (429, True), path
        assert "tenant 'acme'" in mcp_connection(http)("run_python", code="1").text

        with connect(server.url, token=GLOBEX) as globex, connect(server.url, token=OPS) as ops:
            assert globex.lease("chat").sandbox_id != held.sandbox_id
            with pytest.raises(PoolBusy) as refused:
                ops.lease()
        assert (refused.value.limit, refused.value.leased) == ("pool", 0)
        assert "Close sessions" not in str(refused.value)


def test_ps_gives_the_counts_of_each_tenant_in_the_services_settings(server, capsys):
    with connect(server.url, token=ACME) as acme:
        acme.lease("chat")
    assert main(["ps", "--url", server.url, "--tenants", json.dumps(TENANTS)]) == 0
    _, row, *summaries = capsys.readouterr().out.splitlines()
    assert row.split()[-2:] == ["acme", "chat"]
    assert (
        main(["ps", "--url", server.url, "--tenants", json.dumps(TENANTS), "--token", TOKEN]) == 0
    )
    assert " chat\n" in capsys.readouterr().out
    starts = [line.partition(" sessions")[0] for line in summaries]
    assert starts == ["acme: 1 of 1", "globex: 0 of 2", "1 of 2"]


def test_raised_quota_applies_at_once(server):
    def reload(tenants):
        server.call(lambda: server.service.reload([TOKEN], tenants))

    with connect(server.url, token=ACME) as acme:
        acme.lease("a")
        reload(TENANTS | {"acme": {"tokens": [ACME], "max_sessions": 2}})
        try:
            second = acme.lease("b")
        finally:
            reload(TENANTS)
        assert second.run("1").ok


def test_max_timeout_refuses_a_longer_one_and_cuts_the_default_in_every_protocol(server):
    with server.client(ACME) as http, connect(server.url, token=ACME) as pool:
        leases, call = pool.stats().leases, mcp_connection(http)
        with pytest.raises(LimitExceeded, match=r"1 s .* tenant 'acme'"):
            pool.run("1", timeout=2)
        assert http.post("/v1/sessions/a/run", json={"code": "1", "timeout": 2}).status_code == 413
        assert "max_timeout" in call("run_python", code="1", timeout=2).text
        assert pool.stats().leases == leases
        assert "1 s a call" in pool.describe()

        assert "1 s" in pool.run(LOOP).notice
        assert "1 s" in call("run_python", code=LOOP).text
        (session,) = pool.sessions()
        assert session.exec("sleep 600").status == "timeout"
        assert session.spawn("sleep 600").wait(30).status == "timeout"
        assert session.submit(LOOP).result(30).status == "timeout"
        for start in (session.exec, session.spawn, session.submit):
            with pytest.raises(LimitExceeded, match="max_timeout"):
                start("1", timeout=2)
        session.close()

        id = http.post("/api/kernels").json()["id"]
        url = f"ws://127.0.0.1:{server.port}/api/kernels/{id}/channels?token={ACME}"
        with open_websocket(url, proxy=None) as websocket:
            header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request"}
            websocket.send(json.dumps({"header": header, "content": {"code": LOOP}}))
            assert any("1 s" in frame for frame in iter(lambda: websocket.recv(30), None))
        http.delete(f"/api/kernels/{id}")

        sandbox = {"E2b-Sandbox-Id": http.post("/sandboxes", json={}).json()["sandboxID"]}
        assert "1 s" in http.post("/execute", json={"code": LOOP}, headers=sandbox).text


def test_tenant_may_use_only_its_profiles(server):
    with server.client(ACME) as acme, server.client(GLOBEX) as globex:
        refusal = acme.post("/v1/sessions", json={"profile": "large"})
        assert (refusal.status_code, "tenant 'acme'" in refusal.text) == (403, True)
        assert acme.get("/v1/describe?profile=large").status_code == 403
        hidden, missing = (
            acme.post("/sandboxes", json={"templateID": name, "memoryMB": 2048}).text
            for name in ("large", "other")
        )
        assert hidden.replace("large", "other") == missing
        assert "large" not in acme.get("/v1/pool").json()["stats"]["profiles"]
        assert globex.post("/v1/sessions", json={"profile": "large"}).json()["profile"] == "large"
    assert metrics(server, GLOBEX)["tenant_reserved_memory_bytes", "globex"] == 2**30
    with connect(server.url, token=ACME) as pool, pytest.raises(ValueError, match="may not use"):
        pool.lease(profile="large")


def test_body_is_bounded_by_its_own_profile_and_not_by_the_largest(server):
    """Each sends only the start of its body, so a service that waits for the rest times out."""
    limits = server.service.settings.limits

    def status(method, path, size, **headers):
        with contextlib.closing(HTTPConnection("127.0.0.1", server.port, timeout=30)) as http:
            headers |= {"Authorization": f"Bearer {ACME}", "Content-Length": size}
            with contextlib.suppress(ConnectionError):
                http.request(method, path, bytes(10 * 2**20), headers)
            return http.getresponse().status

    with server.client(ACME) as http:
        id = http.post("/sandboxes", json={}).json()["sandboxID"]
    over = limits.workspace + 2**21
    assert over < server.service.settings.by_profile()["large"].limits.workspace
    assert status("PUT", f"/v1/sessions/{id}/files/big", over) == 413
    assert status("POST", "/files?path=big", over, **{"E2b-Sandbox-Id": id}) == 413
    assert status("POST", "/v1/restore", limits.memory + over + 2**24) == 413


def test_usage_is_by_tenant_and_each_sees_only_its_own(server, log):
    def views(token):
        with server.client(token) as http:
            page, stats = http.get("/dashboard.json").json(), http.get("/v1/pool").json()["stats"]
        for counts in (stats, *stats["profiles"].values()):
            del counts["warm"], counts["starting"]
        own = {name: page[name] for name in ("sessions", "usage", "cells", "waits", "ends")}
        return stats, own, metrics(server, token)

    before, idle = metrics(server, OPS), views(ACME)
    with connect(server.url, token=GLOBEX) as pool:
        session = pool.lease("chat")
        results = [session.run(BURN), session.run(SEGFAULT)]
        assert pool.stats().ends["crashed"] == 1
    assert views(ACME) == idle
    assert {tenant for _, tenant in idle[2]} == {"acme"}

    after, used = metrics(server, OPS), sum(result.usage.cpu_seconds for result in results)
    grown = {name: after[name, id] - before[name, id] for name, id in after if id == "globex"}
    assert (grown["tenant_cells_total"], grown["tenant_leases_total"]) == (2, 1)
    assert grown["tenant_cpu_seconds_total"] == pytest.approx(used, abs=1e-4)
    assert used > 0.25
    assert after["tenant_peak_memory_bytes", "globex"] > 100_000_000
    assert after["leased", None] == after["tenant_leased", "globex"] == 1

    plain = metrics(server, TOKEN)
    assert plain["leased", None] == 1
    assert not {tenant for _, tenant in plain} & set(TENANTS)

    line = log("cell")[0]
    assert (line["tenant"], line["peak_memory"]) == ("globex", results[0].usage.peak_memory)
    assert line["cpu_seconds"] == pytest.approx(results[0].usage.cpu_seconds, abs=1e-4)


def test_reply_and_log_lines_share_the_requests_id(server, log):
    with server.client(GLOBEX) as http:
        call = mcp_connection(http)
        replies = [call("run_python", code="1"), call("run_python", code="2")]
        replies += [http.post("/v1/run", json={"code": "3"}, headers={"X-Request-Id": "proxy-7"})]
        ids = [reply.headers["x-request-id"] for reply in replies]
        assert [line["request_id"] for line in log("cell")] == ids
        assert (len(set(ids)), ids[-1]) == (3, "proxy-7")

    with server.client() as nobody:
        for path in ("/healthz", "/", "/mcp", "/sandboxes", "/api", "/nowhere"):
            id = nobody.get(path, headers={"X-Request-Id": "<b> x"}).headers["x-request-id"]
            assert id.isalnum()
    assert all("request_id" in line for line in log("request"))
