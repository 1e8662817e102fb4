"""E2B's pausing, forks, snapshots and templates, on a service with a store and on one without."""

import threading
import time

import e2b
import pytest
from e2b_code_interpreter import Sandbox

from kernelpool import Limits, Profile
from kernelpool.store.record import Record
from support.server import OTHER_TOKEN, Server
from support.waiting import eventually

SHOW = "import os; x, open('f').read(), os.getenv('A')"


@pytest.fixture(scope="module", params=["store", "no store"])
def running_server(request, pool_options, tmp_path_factory):
    store = tmp_path_factory.mktemp("store") if request.param == "store" else None
    with Server(**pool_options | {"store": store}) as server:
        yield server


def prepared(**options):
    sandbox = Sandbox.create(envs={"A": "a"}, metadata={"chat": "42"}, **options)
    sandbox.run_code("x = 1; open('f', 'w').write('text')")
    return sandbox


def listed(state):
    return [each.sandbox_id for each in Sandbox.list(e2b.SandboxQuery(state=[state])).next_items()]


def test_a_paused_sandbox_frees_its_slot_and_resumes_with_its_state(pointed, server):
    with prepared() as sandbox:
        id = sandbox.sandbox_id
        command = sandbox.commands.run("sleep 200", background=True, timeout=0)
        pausing = threading.Thread(target=sandbox.pause)
        code = "print(); x = 2; import time; time.sleep(200)"
        run = sandbox.run_code(code, on_stdout=lambda _: pausing.start())
        pausing.join()
        assert "being paused" in run.error.value
        with pytest.raises(e2b.TimeoutException, match="paused"):
            command.wait()
        assert (server.stats().leased, sandbox.is_running(), sandbox.pause()) == (0, False, False)
        assert (listed(e2b.SandboxState.PAUSED), listed(e2b.SandboxState.RUNNING)) == ([id], [])
        assert sandbox.get_info().metadata == {"chat": "42"}
        with pytest.raises(e2b.TimeoutException, match="It is paused"):
            sandbox.files.read("f")
        with pytest.raises(e2b.SandboxNotFoundException):
            Sandbox.connect(id, api_key=OTHER_TOKEN)

        assert Sandbox.connect(id).run_code(SHOW).text == "(2, 'text', 'a')"
        assert sandbox.pause(mode="filesystem")
        assert sandbox.connect().run_code("x").error.name == "NameError"
        assert (sandbox.files.read("f"), sandbox.pause()) == ("text", True)
    assert Sandbox.list().next_items() == []
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(id)


def test_it_can_pause_at_its_timeout_and_resume_at_a_call(pointed, server):
    with prepared(lifecycle={"on_timeout": "pause", "auto_resume": True}) as sandbox:
        sandbox.set_timeout(0)
        eventually(lambda: server.stats().leased == 0)
        assert sandbox.get_info().state == e2b.SandboxState.PAUSED
        assert sandbox.run_code(SHOW).text == "(1, 'text', 'a')"


def test_forks_go_their_own_ways(pointed):
    with prepared() as sandbox:
        first, second = sandbox.fork(count=2)
        with first, second:
            first.run_code("x = 2; open('f', 'w').write('other')")
            assert second.run_code(SHOW).text == sandbox.run_code(SHOW).text == "(1, 'text', 'a')"
            assert first.run_code(SHOW).text == "(2, 'other', 'a')"


def test_a_snapshot_is_a_template_that_outlasts_its_sandbox(pointed, server, monkeypatch):
    def slow_release(*arguments, release=Record._release):  # lists must not miss a key meanwhile
        time.sleep(0.2)
        release(*arguments)

    monkeypatch.setattr(Record, "_release", slow_release)
    with prepared() as sandbox:
        replaced = sandbox.create_snapshot(name="loaded")
        sandbox.run_code("x = 2")
        snapshot = sandbox.create_snapshot(name="loaded")
        assert sandbox.list_snapshots().next_items() == [snapshot] != [replaced]
    assert (server.stats().leased, Sandbox.list().next_items()) == (0, [])
    for template in (snapshot.snapshot_id, "loaded"):
        with Sandbox.create(template) as copy:
            assert copy.run_code(SHOW).text == "(2, 'text', 'a')"
            copy.run_code("x = 3")
    assert Sandbox.list_snapshots(api_key=OTHER_TOKEN).next_items() == []
    assert not Sandbox.delete_snapshot(snapshot.snapshot_id, api_key=OTHER_TOKEN)
    with pytest.raises(e2b.SandboxException, match="no template"):
        Sandbox.create(snapshot.snapshot_id, api_key=OTHER_TOKEN)
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in "12"] == [True, False]


def test_with_a_store_all_outlasts_a_restart_as_paused(pool_options, point_at, tmp_path):
    options = pool_options | {"store": tmp_path, "warm": 0}
    with Server(**options) as server:
        point_at(server)
        sandbox = prepared()
        sandbox.create_snapshot(name="loaded")
    with Server(port=server.port, **options):
        (info,) = Sandbox.list(e2b.SandboxQuery(metadata={"chat": "42"})).next_items()
        assert (info.sandbox_id, info.state) == (sandbox.sandbox_id, e2b.SandboxState.PAUSED)
        assert sandbox.connect().run_code(SHOW).text == "(1, 'text', 'a')"
        assert Sandbox.create("loaded").run_code(SHOW).text == "(1, 'text', 'a')"


@pytest.mark.parametrize("has_store", [True, False])
def test_a_sandbox_that_cannot_be_saved_runs_on(pool_options, point_at, tmp_path, has_store):
    options = {"store": tmp_path if has_store else None, "store_size": "1m", "warm": 0}
    with Server(**pool_options | options) as server:
        point_at(server)
        sandbox = Sandbox.create()
        sandbox.run_code("import os; x = os.urandom(2**21)")
        refusal = e2b.ServiceBusyException if has_store else e2b.SandboxException
        with pytest.raises(refusal, match="store_size"):
            sandbox.pause(retries=0)
        assert sandbox.run_code("len(x)").text == str(2**21)


def test_a_template_is_a_profile_and_network_options_must_agree_with_it(pool_options, point_at):
    online = Profile(limits=Limits(memory="256m"), allow_hosts=["api.invalid"], warm=0)
    options = {"profiles": {"online": online}, "warm": 0, "max_sessions": 2, "max_waiting": 0}
    with Server(**pool_options | options) as server:
        point_at(server)
        only_api = {"allow_out": ["api.invalid"], "deny_out": ["0.0.0.0/0"]}
        sandbox = Sandbox.create("online", network=only_api | {"allow_public_traffic": False})
        info = sandbox.get_info()
        assert (info.memory_mb, info.allow_internet_access) == (256, True)
        assert info.network["allow_out"] == ["api.invalid"]
        for call in [
            lambda: Sandbox.create(network=only_api),
            lambda: Sandbox.create("online", allow_internet_access=False),
            lambda: Sandbox.create("online", network={"deny_out": ["0.0.0.0/0"]}),
            lambda: sandbox.update_network({"allow_out": ["other.invalid"]}),
        ]:
            with pytest.raises(e2b.SandboxException, match="allow_hosts"):
                call()
        fork, refusal = sandbox.fork(count=2)
        assert (fork.get_info().memory_mb, type(refusal)) == (256, e2b.RateLimitException)
        fork.kill()
        Sandbox.create(network={"deny_out": ["0.0.0.0/0"]}, allow_internet_access=False)
