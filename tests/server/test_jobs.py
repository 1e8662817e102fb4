"""Jobs outlast their client, their session's sleep and the service."""

import json
import signal

import httpx
import pytest

from kernelpool import BackendError, LimitExceeded, connect
from kernelpool.session import jobs
from kernelpool.store.storage import Claim
from support.cells import GATED, SLEEP, evaluate, running, value_of
from support.server import OTHER_TOKEN, TOKEN, Command

EVENTS = {"Accept": "text/event-stream"}


def test_job_goes_on_when_its_client_has_gone(server):
    with connect(server.url, token=TOKEN) as pool:
        job = pool.lease("redeploy").submit(GATED + "print('more'); 42")
        next(job.outputs())
    route = f"/v1/sessions/redeploy/jobs/{job.id}"
    with server.client(OTHER_TOKEN) as other:
        assert [other.get(route).status_code, other.post(f"{route}/cancel").status_code] == [
            404
        ] * 2
    with server.http.stream("GET", f"{route}/outputs", headers=EVENTS) as stream:
        assert next(stream.iter_lines()) == "event: output"
    page = server.http.get(f"{route}/outputs").json()
    assert server.http.get(route).json() == {"id": job.id, "done": False, "result": None}

    server.http.put("/v1/sessions/redeploy/files/go", content=b"")
    rest = server.http.get(f"{route}/outputs?since={page['next']}", headers=EVENTS).text
    data = [json.loads(line[6:]) for line in rest.splitlines() if line.startswith("data: ")]
    text = "".join(output.get("text", "") for output in page["outputs"] + data[:-1])
    assert text == "started\nmore\n"
    assert data[-1] == server.http.get(route).json()["result"]
    assert data[-1]["value"] == "42"


def test_run_with_an_idempotency_key_survives_a_hang_up_and_runs_once(server):
    route, key = "/v1/sessions/retry/run", {"Idempotency-Key": "k"}
    cell = {"code": f"runs = globals().get('runs', 0) + 1{GATED}runs"}
    with server.http.stream("POST", route, json=cell, headers=key | EVENTS) as stream:
        assert next(stream.iter_lines()) == "event: output"
    server.http.put("/v1/sessions/retry/files/go", content=b"")

    result = server.http.post(route, json=cell, headers=key).json()
    assert (result["status"], result["value"], result["stdout"]) == ("ok", "1", "started\n")
    assert server.http.post(route, json={"code": "2"}, headers=key).status_code == 400


def test_cancelled_command_keeps_its_output_and_says_that_it_was_killed(server):
    route, key = "/v1/sessions/killed", {"Idempotency-Key": "k"}
    body = {"command": "echo started; sleep 600"}
    with server.http.stream("POST", f"{route}/exec", json=body, headers=key | EVENTS) as stream:
        assert next(stream.iter_lines()) == "event: output"
    (job,) = server.http.get(f"{route}/jobs").json()["jobs"]
    server.http.post(f"{route}/jobs/{job['id']}/cancel")

    result = server.http.post(f"{route}/exec", json=body, headers=key).json()
    assert (result["status"], result["stdout"]) == ("interrupted", "started\n")
    assert "the command was killed" in result["notice"]


def test_one_shot_run_is_repeated_only_if_it_never_began(make_server):
    server = make_server(max_sessions=1, lease_timeout=0.01)

    def ask(client=server.http):
        cell = {"code": "import uuid; uuid.uuid4()"}
        return client.post("/v1/run", json=cell, headers={"Idempotency-Key": "k"})

    server.http.post("/v1/sessions", json={"key": "full"})
    assert ask().status_code == 429
    server.http.delete("/v1/sessions/full")
    assert ask().json()["value"] == ask().json()["value"] is not None
    with server.client(OTHER_TOKEN) as other:
        assert ask(other).json()["value"] != ask().json()["value"]


def test_what_is_kept_is_bounded_in_memory_and_in_the_store(make_pool, tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_UNFINISHED", 2)
    monkeypatch.setattr(jobs, "MAX_FINISHED", 3)
    monkeypatch.setattr(jobs, "MAX_KEPT_BYTES", 100_000)
    session = make_pool(store=tmp_path / "store").lease("chat")
    made = []
    for _ in range(4):
        made.append(session.submit("print('x' * 20_000)"))
        made[-1].result()

    assert session.jobs() == [job.id for job in made[1:]]
    old = session.job(made[2].id).result()
    assert (old.ok, old.stdout, old.truncated) == (True, "", True)
    assert "no longer kept" in old.notice
    assert len(session.job(made[3].id).result().stdout) == len(made[0].result().stdout) == 20_001
    sizes = [path.stat().st_size for path in tmp_path.glob("store/*/job-*")]
    assert len(sizes) == 3 and sum(sizes) < 100_000
    session.submit(SLEEP), session.submit(SLEEP)
    with pytest.raises(LimitExceeded, match="2 unfinished jobs"):
        session.submit("1")
    session.close()
    assert not list(tmp_path.glob("store/*/job-*"))


def test_long_job_is_kept_by_its_end_and_a_queued_one_does_not_begin_at_shutdown(
    make_pool, tmp_path, monkeypatch
):
    monkeypatch.setattr(jobs, "MAX_FINISHED", 2)
    pool = make_pool(store=tmp_path / "store")
    session = pool.lease("chat")
    long = session.submit("until [ -e go ]; do sleep .01; done; echo trained", language="bash")
    session.submit("1").result()
    session.files.write("go", "")
    long.result()
    session.submit("2").result()
    assert session.job(long.id).result().stdout == "trained\n"

    cut, queued = (session.submit("echo started; sleep 20", language="bash") for _ in range(2))
    next(cut.outputs())
    pool.close()
    result = make_pool(store=tmp_path / "store", warm=0).get("chat").job(queued.id).result()
    assert "shutting down. The job had not begun" in result.notice


def test_result_is_read_while_the_session_sleeps(make_pool, tmp_path, monkeypatch):
    pool = make_pool(store=tmp_path / "store", max_sessions=1)
    session = pool.lease("chat")
    job = session.submit(GATED + "count = 1; count", idempotency_key="k")

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Claim, "save_job", full)
        with pytest.raises(BackendError, match="No space left"):
            session.submit("count = 'unrecorded'")
        session.files.write("go", "")
        assert job.result().ok  # and it is written before the session sleeps
    other = pool.lease("other")

    assert value_of(pool.get("chat").job(job.id).result()) == 1
    assert pool.sessions() == [other]
    assert session.submit(GATED + "count = 1; count", idempotency_key="k").done()
    assert evaluate(session, "count") == 1


def test_shutdown_and_kill_are_named_and_nothing_runs_twice(tmp_path):
    arguments = (f"--store={tmp_path / 'store'}", f"--token={TOKEN}", "--drain-timeout=0.1")
    with Command(tmp_path, *arguments) as service, connect(service.url, token=TOKEN) as pool:
        session = pool.lease("chat")
        cut, queued = session.submit(SLEEP), session.submit("1 + 1", idempotency_key="queued")
        next(cut.outputs())
        cell = running(pool.lease())
        service.process.send_signal(signal.SIGTERM)
        assert "shutting down" in cell.result().notice
        assert service.process.wait(60) == 0

    with Command(tmp_path, *arguments) as service, connect(service.url, token=TOKEN) as pool:
        session = pool.get("chat")
        result = session.job(cut.id).result()
        assert (result.status, result.stdout) == ("interrupted", "started\n")
        assert "shutting down" in result.notice
        assert "shutting down. The job had not begun" in session.job(queued.id).result().notice
        assert value_of(session.submit("1 + 1", idempotency_key="queued").result()) == 2
        next(session.submit(SLEEP, idempotency_key="killed").outputs())

    with Command(tmp_path, *arguments) as service:
        headers = {"Authorization": f"Bearer {TOKEN}", "Idempotency-Key": "killed"}
        url = f"{service.url}/v1/sessions/chat/run"
        result = httpx.post(url, json={"code": SLEEP}, headers=headers, timeout=60).json()
        assert (result["status"], result["state"]) == ("crashed", "lost")
        assert "is not run again" in result["notice"]
