"""Any replica takes any request. tests/contract has the calls that need nothing more."""

import itertools
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kernelpool import connect
from kernelpool.cli import main
from kernelpool.pool import LocalPool
from kernelpool.server.replicas import route
from kernelpool.server.service import Service
from support import s3
from support.cells import GATED, SLEEP, evaluate, in_thread, running
from support.daemons import make_certificates
from support.proxy import Proxy
from support.server import OTHER_TOKEN, TOKEN, Command, Server, until_met
from support.waiting import eventually

COUNT = "n = globals().get('n', 0) + 1; n"
_keys = (f"chat-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def pair(minio, pool_options):
    options = pool_options | {"store": s3.new_store(), "replica": True, "max_sessions": 32}
    with pytest.MonkeyPatch.context() as patch:
        s3.use(patch, minio.address)
        with Server(**options) as first, Server(**options) as second:
            until_met(first, second)
            yield first, second


def run(server, key, code, **options):
    return server.http.post(f"/v1/sessions/{key}/run", json={"code": code}, **options)


def keys_at(server):
    return {s.key.partition("/")[2] for s in server.call(server.service.pool.sessions) if s.key}


def new_session(*servers, code="n = 0"):
    """Its key, its owner, and the others."""
    key = next(_keys)
    assert run(servers[0], key, code).json()["ok"]
    return key, *sorted(servers, key=lambda server: key not in keys_at(server))


def test_first_calls_that_race_at_both_replicas_reach_one_session(pair):
    for key in itertools.islice(_keys, 4):
        with ThreadPoolExecutor(6) as threads:
            replies = list(threads.map(run, pair * 3, [key] * 6, [COUNT] * 6))
        assert sorted(reply.json()["value"] for reply in replies) == list("123456")
        assert [key in keys_at(server) for server in pair].count(True) == 1


def test_session_with_no_key_is_reached_by_its_name_and_its_fork_by_its_key(pair):
    first, second = pair
    name = first.http.post("/v1/sessions").json()["name"]
    assert [run(server, name, COUNT).json()["value"] for server in pair] == ["1", "2"]
    assert second.http.post(f"/v1/sessions/{name}/fork", json={"key": "fork"}).is_success
    assert [run(server, "fork", COUNT).json()["value"] for server in pair] == ["3", "4"]
    assert second.http.delete(f"/v1/sessions/{name}").status_code == 204
    assert {run(server, name, "1").status_code for server in pair} == {410}
    assert run(first, "~" + "0" * 16, "1").status_code == 410


def test_fork_onto_a_key_of_another_replica_is_refused_and_harms_neither(pair):
    key, owner, other = new_session(*pair, code="n = 7")
    name = other.http.post("/v1/sessions").json()["name"]
    assert other.http.post(f"/v1/sessions/{name}/fork", json={"key": key}).status_code == 400
    assert run(owner, key, "n").json()["value"] == "7"


def test_list_link_and_job_work_from_either_replica_and_only_for_their_tenant(pair):
    key, owner, other = new_session(*pair, code="open('f', 'w').write('mine')")
    url = owner.http.post(f"/v1/sessions/{key}/links", json={"path": "f"}).json()["url"]
    job = owner.http.post(f"/v1/sessions/{key}/jobs", json={"code": "6 * 7"}).json()["id"]
    with other.client() as browser:
        assert browser.get(url.replace(owner.url, other.url)).text == "mine"
    path = f"/v1/sessions/{key}/jobs/{job}"
    assert eventually(lambda: other.http.get(path).json()["result"])["value"] == "42"

    for server in pair:
        listing = server.http.get("/v1/sessions?asleep=true").json()
        keys = [row["key"] for row in listing["sessions"] if row["key"]]
        assert (sorted(keys), listing["complete"]) == (
            sorted(keys_at(owner) | keys_at(other)),
            True,
        )
        with server.client(OTHER_TOKEN) as stranger:
            assert stranger.get("/v1/sessions").json()["sessions"] == []
            assert stranger.get(path).status_code == 404


def test_one_shot_run_is_not_repeated_by_another_replica(pair):
    cell, headers = {"code": "import uuid; uuid.uuid4()"}, {"Idempotency-Key": "once"}
    first, second = (s.http.post("/v1/run", json=cell, headers=headers).json() for s in pair)
    assert first["ok"] and first == second


def test_large_file_and_an_odd_path_pass_through_whole(pair):
    key, owner, other = new_session(*pair)
    data, path = os.urandom(17_000_000), f"/v1/sessions/{key}/files/a%20b/%252F%3F%C3%A9"
    assert other.http.put(path, content=iter([data[:9], data[9:]])).is_success
    assert run(owner, key, "import os; os.listdir('a b')").json()["value"] == "['%2F?é']"
    assert other.http.get(path).content == data
    assert other.http.get(path, headers={"Range": "bytes=5-9"}).content == data[5:10]


def test_client_that_hangs_up_stops_its_cell_and_leaves_no_half_file(pair):
    key, owner, other = new_session(*pair, code="open('f', 'w').write('old')")
    events = {"json": {"code": SLEEP, "timeout": 600}, "headers": {"Accept": "text/event-stream"}}
    with other.http.stream("POST", f"/v1/sessions/{key}/run", **events) as reply:
        assert next(reply.iter_lines()) == "event: output"
    with socket.create_connection(("127.0.0.1", other.port)) as connection:
        head = f"PUT /v1/sessions/{key}/files/f HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Authorization: Bearer {TOKEN}\r\nTransfer-Encoding: chunked\r\n\r\n"
        connection.sendall(f"{head}3\r\nnew\r\n".encode())
        eventually(lambda: other.service.replicas.is_forwarding)
    eventually(lambda: not other.service.replicas.is_forwarding)
    assert run(owner, key, "open('f').read()").json()["value"] == "'old'"


@pytest.mark.parametrize(
    ("method", "header", "status"),
    [
        ("PUT", "Content-Length: 2", 204),
        ("PUT", "Content-Length: 200", 204),
        ("PUT", "X-Note: a\x01b", 400),
        ("put", "X-Note: a", 405),
    ],
)
def test_malformed_upload_is_passed_on_whole_or_refused(method, header, status, pair):
    key, owner, other = new_session(*pair, code="open('f', 'w').write('old')")
    with socket.create_connection(("127.0.0.1", other.port), 30) as connection:
        head = f"{method} /v1/sessions/{key}/files/f HTTP/1.1\r\nHost: localhost\r\n{header}\r\n"
        head += f"Authorization: Bearer {TOKEN}\r\nTransfer-Encoding: chunked\r\n\r\n"
        connection.sendall(f"{head}5\r\nwhole\r\n0\r\n\r\n".encode())
        assert int(connection.recv(1000).split()[1]) == status
    expected = "whole" if status == 204 else "old"
    assert owner.http.get(f"/v1/sessions/{key}/files/f").text == expected


def test_client_cannot_pose_as_a_replica_and_sees_no_replicas_header(pair):
    key, owner, other = new_session(*pair)
    reply = run(other, key, COUNT, headers={"X-Request-Id": "mine"})
    assert (reply.headers["x-request-id"], reply.headers.get("kernelpool-replica")) == (
        "mine",
        None,
    )
    for forged in ("", "x", f"{owner.service.replicas.tag}-1 1 1  00 {'0' * 64}"):
        assert run(owner, key, COUNT, headers={"Kernelpool-Replica": forged}).status_code == 403
    with other.client() as nobody:
        assert nobody.post(f"/v1/sessions/{key}/run", json={"code": COUNT}).status_code == 401
    assert run(other, key, "n").json()["value"] == "1"


def test_stopping_replica_finishes_its_cell_and_hands_its_sessions_over(make_replica):
    until_met(*(both := [make_replica(checkpoints=False) for _ in range(2)]))
    key, owner, other = new_session(*both)
    with connect(other.url, token=TOKEN) as pool, connect(owner.url, token=TOKEN) as direct:
        name = owner.http.post("/v1/sessions").json()["name"]
        session = pool.lease(key)
        job = session.submit("n = 1; 'from the job'")
        cell = running(session, f"{GATED}n += 1")
        drained = in_thread(owner.drain)
        eventually(lambda: owner.service.draining)
        assert direct.run("'new work goes elsewhere'").ok
        session.files.write("go", "")
        assert cell.result().ok
        drained.result()
        owner.close()

        result = session.run("n")
        assert (result.value, result.state, result.notice) == ("2", "restored", None)
        assert session.job(job.id).result().value == "'from the job'"
        assert run(other, name, "1").status_code == 410
        with pytest.raises(ValueError, match="session with no key"):
            pool.lease(name)


def test_request_that_outlasts_the_replica_that_passed_it_on_is_told_so(make_replica):
    until_met(*(both := [make_replica() for _ in range(2)]))
    key, owner, other = new_session(*both)
    with other.client(TOKEN) as http:
        code = f"open('began', 'w')\n{SLEEP}"
        call = in_thread(http.post, f"/v1/sessions/{key}/run", json={"code": code})
        eventually(lambda: owner.http.get(f"/v1/sessions/{key}/files/began").is_success)
        other.close()
        reply = call.result()
    assert (reply.status_code, "may or may not have been done" in reply.text) == (502, True)
    assert run(owner, key, COUNT).json()["value"] == "1"


def replica_command(folder, bucket, *arguments, scheme="http", advertised=None):
    port = s3.free_port()
    own = f"--advertise-url={scheme}://127.0.0.1:{advertised or port}", f"--store={bucket}"
    return Command(folder, f"--token={TOKEN}", "--checkpoints", *own, *arguments, port=port)


def test_cell_of_a_replica_that_is_killed_is_not_run_again(make_replica, bucket, tmp_path):
    with replica_command(tmp_path, bucket) as doomed, connect(doomed.url, token=TOKEN) as direct:
        evaluate(direct.lease("a"), "n = 1")
        direct.lease("a").files.write("f", "acknowledged")
        once = {"json": {"code": "1"}, "headers": {"Idempotency-Key": "once"}}
        auth = {"Authorization": f"Bearer {TOKEN}"}
        with httpx.Client(base_url=doomed.url, headers=auth, trust_env=False) as http:
            assert http.post("/v1/run", timeout=60, **once).is_success
            name = http.post("/v1/sessions", timeout=60).json()["name"]
        survivor = make_replica()
        code, repeatable = f"open('began', 'w')\n{SLEEP}", {"Idempotency-Key": "job"}
        plain = in_thread(run, survivor, "a", code)
        eventually(lambda: survivor.http.get("/v1/sessions/a/files/began").is_success)
        job = survivor.http.post("/v1/sessions/a/jobs", json={"code": COUNT}, headers=repeatable)
        doomed.process.kill()
        reply = plain.result()

    assert reply.status_code == 502
    assert "may or may not have been done" in reply.json()["error"]["message"]
    assert not survivor.http.get("/v1/sessions").json()["complete"]
    again = survivor.http.post("/v1/sessions/a/jobs", json={"code": COUNT}, headers=repeatable)
    assert again.json() == job.json() | {"done": True}
    ended = survivor.http.get(f"/v1/sessions/a/jobs/{job.json()['id']}").json()["result"]
    assert (ended["ok"], "may" in ended["notice"]) == (False, True), ended
    result = run(survivor, "a", "open('f').read()").json()
    assert (result["value"], result["workspace"]) == ("'acknowledged'", "restored")
    assert "replica stopped" in result["notice"]
    assert survivor.stats().cells == 1
    assert run(survivor, name, "1").status_code == 410
    assert survivor.http.post("/v1/run", **once).status_code == 410
    assert survivor.http.get("/v1/sessions").json()["complete"]


def test_owner_that_cannot_be_reached_keeps_its_key_and_is_named(
    make_replica, minio, bucket, tmp_path, monkeypatch, capfd, caplog
):
    monkeypatch.setattr(route, "WAIT_SECONDS", 4)  # several heartbeats, and so several tries
    way = Proxy(None, ("127.0.0.1", s3.free_port()))
    with replica_command(tmp_path, bucket, advertised=way.address[1]) as owner:
        with connect(owner.url, token=TOKEN) as direct:
            evaluate(direct.lease("a"), "n = 1")
        reply = run(other := make_replica(), "a", COUNT)
        assert reply.status_code == 503
        assert "advertise_url" in reply.json()["error"]["message"]

        assert main(["ps", f"--url={other.url}", f"--token={TOKEN}"]) == 0
        assert "A replica did not answer" in capfd.readouterr().err
        with connect(other.url, token=TOKEN) as pool:
            assert pool.sessions() == []
        assert "may be missing from the list" in caplog.text

        with Proxy(minio.address, way.address):  # some other server has that address
            eventually(lambda: "is no replica" in other.http.get("/v1/sessions/a").text)
        assert "check the advertise_url of" in caplog.text
        with Proxy(("127.0.0.1", httpx.URL(owner.url).port), way.address):
            assert eventually(lambda: run(other, "a", COUNT).json().get("value")) == "2"


def test_replicas_know_each_others_certificates_whoever_signed_them(bucket, tmp_path):
    make_certificates(tmp_path)

    def replica(side):
        files = f"--tls-cert={tmp_path / side}/cert.pem", f"--tls-key={tmp_path / side}/key.pem"
        return replica_command(tmp_path, bucket, *files, scheme="https")

    with replica("server") as owner:
        with connect(owner.url, token=TOKEN, ca=tmp_path / "server/cert.pem") as pool:
            evaluate(pool.lease("a"), "n = 1")
        with (
            replica("client") as other,
            connect(other.url, token=TOKEN, ca=tmp_path / "client/cert.pem") as pool,
        ):
            result = pool.lease("a").run("n")
    assert (result.value, result.state) == ("1", "kept")


@pytest.mark.parametrize(
    ("url", "store", "tokens", "cause"),
    [
        ("10.0.0.5:8000", "s3://bucket", [TOKEN], "must be like http://"),
        ("https://10.0.0.5", "s3://bucket", [TOKEN], "https if it has tls_cert"),
        ("http://0.0.0.0:8000", "s3://bucket", [TOKEN], "as the others reach it"),
        ("http://a:8000/path", "s3://bucket", [TOKEN], "must be like"),
        ("http://a:8000", "folder", [TOKEN], "need store=s3://"),
        ("http://a:8000", "s3://bucket", [], "the same tokens"),
    ],
)
def test_replica_that_could_not_work_is_refused(url, store, tokens, cause):
    with pytest.raises(ValueError, match=cause):
        Service(LocalPool(store=store), tokens, advertise_url=url)
