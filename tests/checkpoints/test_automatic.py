"""Pool(checkpoints=True)."""

import contextlib

import pytest

from kernelpool import Limits, Pool
from kernelpool.backends.docker import connect
from support.waiting import eventually

LEAK = "leak = []\nwhile True: leak.append(b'x' * 10_000_000)"


@pytest.fixture(scope="module")
def pool(pool_options):
    with Pool(**pool_options, checkpoints=True) as pool:
        yield pool


def wait_until_saved(session):
    eventually(lambda: session._core._autosave.is_settled)


def test_each_kind_of_death_goes_back_to_the_last_finished_cell(session):
    session.run("steps = []; ballast = bytearray(60_000_000)")
    deaths = {"oom": LEAK, "timeout": "while True: pass", "crashed": "import os; os.abort()"}
    for done, (status, code) in enumerate(deaths.items(), 1):
        before = session.sandbox_id
        # No pause between these two, and the first ends in an error: it has still finished.
        session.run(f"steps.append({done}); open('f', 'w').write('before'); 1 / 0")
        doomed = f"steps.append('half done'); open('f', 'w').write('during')\n{code}"
        result = session.run(doomed, timeout=1 if status == "timeout" else 60)

        assert (result.status, result.state, result.workspace) == (status, "restored", "kept")
        assert "as they were after the last finished cell" in result.notice
        after = session.run("steps, len(ballast), open('f').read(), 'leak' in dir()")
        assert after.value == repr((list(range(1, done + 1)), 60_000_000, "during", False))
        assert (after.state, after.notice) == ("kept", None)
        assert session.sandbox_id != before


def test_checkpoint_goes_on_when_its_writer_was_left_stopped(session):
    session.run("""
import os, signal
class Stops:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGSTOP)
        return int, (7,)
x = Stops()
""")
    assert session.run("os.abort()").state == "restored"
    assert session.run("x").value == "7"


def test_two_deaths_in_a_row_restore_the_same_state(session):
    session.run("x = 7; numbers = (n for n in [])")
    results = [session.run("import os; os.abort()") for _ in range(2)]

    assert [result.state for result in results] == ["restored", "restored"]
    assert "numbers (" in results[0].notice
    assert session.run("x").value == "7"


def test_removed_container_comes_back_with_the_checkpoints_files(session):
    session.run("x = 7; open('f', 'w').write('mirrored')")
    wait_until_saved(session)
    with contextlib.closing(connect()) as docker:
        docker.remove_container(session.sandbox_id, force=True)
    eventually(lambda: session.sandbox_id is None)
    result = session.run("x, open('f').read()")

    assert (result.value, result.state, result.workspace) == ("(7, 'mirrored')", *["restored"] * 2)


def test_files_stay_in_the_checkpoint_when_a_cell_shuts_the_workspace(session):
    session.run("open('f', 'w').write('mirrored'); import os; os.chmod('/workspace', 0)")
    wait_until_saved(session)
    with contextlib.closing(connect()) as docker:
        docker.remove_container(session.sandbox_id, force=True)
    eventually(lambda: session.sandbox_id is None)
    assert session.files.read("f") == b"mirrored"


def test_variable_with_no_room_is_reported_once_and_the_others_are_saved(make_pool, caplog):
    session = make_pool(warm=0, checkpoints=True, limits=Limits(memory="256m")).lease()
    assert session.run("small = 2; words = [str(n) for n in range(2_000_000)]").ok
    wait_until_saved(session)
    first = session.run("len(words)")
    wait_until_saved(session)

    assert (first.value, first.state) == ("2000000", "kept")
    assert "would not survive a crash: words (too large" in first.notice
    assert session.run("small").notice is None
    assert caplog.text.count("too large for the memory that is free") == 1
    with session.fork() as fork:
        result = fork.run("small")
    assert (result.value, "words (too large" in result.notice) == ("2", True)


def test_checkpoints_neither_change_the_state_nor_hold_up_a_cell(session):
    session.run(
        "import subprocess, time\n"
        "class Slow:\n"
        "    saves = 0\n"
        "    def __reduce__(self):\n"
        "        Slow.saves += 1; print('saving'); time.sleep(1000)\n"
        "slow = Slow()\n"
        "child = subprocess.Popen(['cat'], stdin=subprocess.PIPE)"
    )
    # A snapshot that held on to the pipe would keep `cat` alive.
    assert session.run("child.stdin.close(); child.wait()").value == "0"
    wait_until_saved(session)
    result = session.run("Slow.saves")

    assert (result.value, result.stdout, result.state) == ("0", "", "kept")


def test_snapshots_do_not_use_up_the_processes(session):
    for number in range(200):
        assert session.run(f"x = {number}").ok
    wait_until_saved(session)

    count = session.run("import os; sum(name.isdigit() for name in os.listdir('/proc'))")
    assert int(count.value) < 20


def test_reset_forgets_the_checkpoint(session):
    session.run("x = 7")
    wait_until_saved(session)
    session.reset()

    assert session.run("import os; os.abort()").state == "lost"
    assert session.run("'x' in dir()").value == "False"
