"""The five invariants, each on real containers."""

import os
import signal
import subprocess
import sys

import pytest

from kernelpool import BackendError
from kernelpool.backends.docker import connect
from kernelpool.kernel import launch
from support.cells import BLOW_UP, LOOP, evaluate, in_thread
from support.containers import exists, owned_by
from support.waiting import eventually


def test_1_a_sandbox_serves_one_lease_ever(containers, make_pool):
    pool = make_pool(max_sessions=1)
    served = []
    for _ in range(2):
        with pool.lease() as session:
            served.append(session.sandbox_id)
            assert evaluate(session, "import os; os.path.exists('/tmp/mark')") is False
            evaluate(session, "open('/tmp/mark', 'w').close()")
    assert served[0] != served[1]
    eventually(lambda: not containers() & set(served))


def test_2_every_call_ends_although_the_whole_sandbox_is_frozen(make_pool):
    pool = make_pool(warm=0, timeout=1)
    sessions = [lease.result() for lease in [in_thread(pool.lease) for _ in range(3)]]
    frozen = [session.sandbox_id for session in sessions]
    with connect() as client:
        for container in frozen:
            client.pause(container)
    cell = in_thread(sessions[0].run, "1")
    calls = [
        in_thread(sessions[1].files.write, "f", bytes(2**23)),
        in_thread(sessions[2].variables),
    ]

    assert (cell.result().status, cell.result().workspace) == ("timeout", "lost")
    assert [type(call.exception()) for call in calls] == [TimeoutError] * 2
    eventually(lambda: not any(map(exists, frozen)))
    result = sessions[2].run("1", timeout=60)
    assert (result.status, result.state) == ("ok", "lost")
    assert "the cell was stopped" not in result.notice  # no cell was running


def test_2_setup_that_never_ends_is_stopped(containers, make_pool, monkeypatch):
    monkeypatch.setattr(launch, "LEAST_SETUP_SECONDS", 0)
    with pytest.raises(BackendError, match=r"setup.*more than 0\.5 s"):
        make_pool(setup=LOOP, timeout=0.5)
    assert containers() == set()


def test_3_a_failure_is_a_result_with_its_true_cause(session):
    # All three end with the status that people read as "out of memory".
    causes = {
        BLOW_UP: ("oom", "Out of memory"),
        "import os; os.kill(os.getpid(), 9)": ("crashed", "SIGKILL"),
        "import sys; sys.exit(137)": ("error", "SystemExit"),
    }
    for code, (status, words) in causes.items():
        result = session.run(code)
        assert (result.status, result.exit_code) == (status, 137)
        assert words in result.to_text()
        assert ("memory" in result.to_text()) == (status == "oom")


def test_4_a_cell_cannot_speak_for_its_supervisor_or_reach_out_of_a_folder(session, tmp_path):
    for path in [f"/proc/1/fd/{fd}" for fd in range(6)] + ["/proc/1/mem"]:
        assert session.run(f"open({path!r}, 'wb')").error.name == "PermissionError"

    forgery = """
import os, sys
frames = sys.modules['_kernelpool.frames']
os.write(1, frames.encode(frames.DIED, 0, {'cause': 'oom'}));
"""
    assert session.run(forgery).status == "ok"

    (secret := tmp_path / "secret").write_text("on the host")
    evaluate(session, f"os.symlink({str(secret)!r}, 'a'); os.symlink('..', 'up')")
    session.files.download(".", tmp_path / "out")
    assert os.listdir(tmp_path / "out") == []


OWNER = """
from kernelpool import Pool

pool = Pool(warm=1, preload=(), timeout=600)
session = pool.lease()
pool.wait()
code = "import subprocess; subprocess.Popen(['sleep', '600']); print('busy'); sum(range(10**18))"
owner = pool._core.profiles['default'].backend._owner
session.run(code, on_output=lambda _: print(owner, flush=True))
"""


def test_5_nothing_outlives_an_owner_that_is_killed_mid_cell():
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE) as owner:
        try:
            label = owner.stdout.readline().decode().strip()
            assert len(owned_by(label)) == 2
        finally:
            owner.send_signal(signal.SIGKILL)
    eventually(lambda: not owned_by(label), seconds=10)
