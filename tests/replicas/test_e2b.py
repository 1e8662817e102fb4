"""E2B's SDK, with each request going to the next replica."""

from concurrent.futures import ThreadPoolExecutor

import e2b
import httpx
import pytest
from e2b_code_interpreter import Sandbox

from support.waiting import eventually

SHOW = "import os; x, open('f').read(), os.getenv('A')"
KEPT = "(1, 'text', 'a')"


@pytest.fixture
def fleet(make_fleet, point_at):
    point_at(fleet := make_fleet())
    return fleet


def prepared(**options):
    sandbox = Sandbox.create(envs={"A": "a"}, metadata={"chat": "42"}, **options)
    sandbox.run_code("x = 1")
    sandbox.files.write("f", "text")
    return sandbox


def states():
    return {each.sandbox_id: each.state.value for each in Sandbox.list().next_items()}


def check_signed_urls(fleet, sandbox):
    down, up = sandbox.download_url("f"), sandbox.upload_url("g")
    with httpx.Client(trust_env=False, timeout=120) as http:
        for replica in fleet.replicas:
            assert http.get(down.replace(fleet.url, replica.url)).text == "text"
            http.post(up.replace(fleet.url, replica.url), files={"file": ("g", replica.url)})
            assert sandbox.files.read("g") == replica.url
            for wrong in (http.get(up), http.post(f"{down}&method=GET", content=b"x")):
                assert wrong.status_code == 401


def test_a_sandbox_runs_on_with_its_timeout_when_its_replica_stops(fleet):
    sandbox = prepared(idempotency_key="once")
    id = sandbox.sandbox_id
    command = sandbox.commands.run("cat", background=True, stdin=True)
    sandbox.commands.send_stdin(command.pid, "typed")
    sandbox.commands.close_stdin(command.pid)
    assert command.wait().stdout == "typed"
    check_signed_urls(fleet, sandbox)
    sandbox.set_timeout(1000)
    ends = sandbox.get_info().end_at
    assert [states() for _ in "123"] == [{id: "running"}] * 3

    fleet.stop_owner()
    assert [states() for _ in "12"] == [{id: "running"}] * 2
    assert (sandbox.is_running(), sandbox.get_info().end_at) == (True, ends)
    assert Sandbox.create(idempotency_key="once").sandbox_id == id
    assert sandbox.run_code(SHOW).text == KEPT

    assert (sandbox.pause(), sandbox.pause(), fleet.leased()) == (True, False, 0)
    assert [states() for _ in "12"] == [{id: "paused"}] * 2
    assert sandbox.connect().run_code(SHOW).text == KEPT
    assert (sandbox.kill(), sandbox.kill(), sandbox.is_running()) == (True, False, False)
    assert [states() for _ in "12"] == [{}] * 2


def test_timeouts_and_signed_urls_hold_for_sandboxes_that_no_replica_has(make_fleet, point_at):
    first = make_fleet(1)
    point_at(first)
    lasting, ending = prepared(), Sandbox.create()
    pausing = prepared(lifecycle={"on_timeout": "pause"})
    url = lasting.download_url("f")
    for sandbox in (ending, pausing):
        sandbox.set_timeout(5)
    first.stop_owner()

    point_at(fleet := make_fleet(2))
    assert httpx.get(url.replace(first.url, fleet.url), trust_env=False).text == "text"
    expected = {lasting.sandbox_id: "running", pausing.sandbox_id: "paused"}
    eventually(lambda: states() == expected)
    assert (states(), fleet.leased()) == (expected, 0)
    assert Sandbox.connect(pausing.sandbox_id).run_code(SHOW).text == KEPT

    # Each replica has a timer for it by now, which must not outdo the time that another gave it.
    Sandbox.set_timeout(lasting.sandbox_id, 5)
    states(), states()
    Sandbox.set_timeout(lasting.sandbox_id, 1000)
    Sandbox.set_timeout(pausing.sandbox_id, 5)
    eventually(lambda: fleet.leased() == 0)
    assert Sandbox.connect(lasting.sandbox_id).run_code(SHOW).text == KEPT


def test_a_snapshot_starts_sandboxes_on_every_replica_at_once(fleet):
    with prepared() as sandbox:
        sandbox.create_snapshot(name="loaded")
        (fork,) = sandbox.fork()
        with fork:
            assert fork.run_code(SHOW).text == KEPT
    with ThreadPoolExecutor() as threads:
        copies = list(threads.map(Sandbox.create, ["loaded"] * 3))
        assert [each.stats().leased for each in fleet.replicas] == [1, 1, 1]
        assert [copy.run_code(SHOW).text for copy in copies] == [KEPT] * 3
        repeats = set(threads.map(lambda _: Sandbox.create(idempotency_key="k").sandbox_id, "123"))
    assert len(repeats) == 1

    pages, found = Sandbox.list(limit=3), []
    while pages.has_next:
        found += pages.next_items()
    assert {each.sandbox_id for each in found} == {copy.sandbox_id for copy in copies} | repeats
    assert [each.started_at for each in found] == sorted(
        (e.started_at for e in found), reverse=True
    )
    assert [Sandbox.delete_snapshot("loaded") for _ in "12"] == [True, False]
    for _ in fleet.replicas:
        with pytest.raises(e2b.SandboxException, match="no template"):
            Sandbox.create("loaded")
