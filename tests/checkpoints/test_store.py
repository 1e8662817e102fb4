"""Pool(store=), on a folder and on a bucket."""

import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelpool import Closed, PoolBusy
from kernelpool.store.head import home_of
from support.stores import folder_only
from support.waiting import eventually


def remember(session, value):
    assert session.run(f"mine = {value!r}; open('mine', 'w').write(mine)").ok


def recall(session):
    return session.run("print(mine, open('mine').read(), end='')")


def test_idle_session_sleeps_and_its_handle_or_its_key_wakes_it(open_pool, store):
    pool = open_pool(idle_timeout=1)
    key = "../../a key/with \\ anything ü"
    session = pool.lease(key)
    remember(session, "a")
    first = session.sandbox_id
    eventually(lambda: pool.stats().ends.get("asleep"))

    assert (pool.sessions(), session.sandbox_id, pool.get(key)) == ([], None, session)
    assert store.homes() == [home_of(key)]
    result = recall(session)
    assert (result.stdout, result.state, result.notice) == ("a a", "restored", None)
    assert session.sandbox_id != first

    eventually(lambda: not pool.sessions())
    assert pool.lease(key) is session
    assert len(session.notebook().cells) == 2
    session.close()
    assert store.homes() == []
    assert pool.get(key) is None


def test_closing_the_pool_saves_keyed_sessions_for_the_next_program(open_pool, store):
    with open_pool() as pool, ThreadPoolExecutor() as threads:
        remember(pool.lease(), "nobody's")
        session = pool.lease("a")
        remember(session, "a")
        began = []
        running = threads.submit(session.run, "print(1)\nwhile True: pass", on_output=began.append)
        eventually(lambda: began)
        queued = threads.submit(session.run, "mine = 'queued'\nwhile True: pass")
        eventually(lambda: session._core.expiry.calls == 2)
        pool.close()
    assert running.result().status == "interrupted"
    assert isinstance(queued.exception(), Closed)
    with pytest.raises(Closed):
        session.run("1")
    assert len(store.homes()) == 1

    pool = open_pool()
    other = pool.lease("b")
    assert recall(other).error.name == "NameError"
    with pytest.raises(ValueError, match="has a session already"):
        pool.lease("a", restore=other.checkpoint())
    assert recall(pool.lease("a")).stdout == "a a"


def test_longest_idle_session_makes_room_and_a_busy_or_unkeyed_one_does_not(open_pool):
    pool = open_pool(max_sessions=2, lease_timeout=60)
    sessions = {key: pool.lease(key) for key in "ab"}
    remember(sessions["b"], "b")
    remember(sessions["a"], "a")

    remember(pool.lease("c"), "c")

    assert {session.key for session in pool.sessions()} == {"a", "c"}
    with ThreadPoolExecutor() as threads:
        results = threads.map(lambda key: recall(pool.lease(key)).stdout, "bcab")
    assert list(results) == ["b b", "c c", "a a", "b b"]
    assert pool.stats().leased == 2


def test_full_pool_with_nothing_to_put_to_sleep_is_busy(open_pool):
    pool = open_pool(max_sessions=1, lease_timeout=1)
    with pool.lease(), pytest.raises(PoolBusy):
        pool.lease("a")


def test_interrupt_ends_a_cells_wait_for_its_session_to_wake(open_pool):
    pool = open_pool(max_sessions=1, lease_timeout=600)
    remember(sleeper := pool.lease("a"), "a")
    with pool.lease() as blocker, ThreadPoolExecutor() as threads:
        waiting = threads.submit(sleeper.run, "mine = 'changed'")
        eventually(lambda: pool.stats().waiting)
        sleeper.interrupt()
        assert (waiting.result().status, waiting.result().state) == ("interrupted", "kept")
        assert blocker.sandbox_id
    assert recall(sleeper).stdout == "a a"


def test_reset_of_a_sleeping_session_starts_one_sandbox(open_pool):
    with open_pool() as pool:
        remember(pool.lease("a"), "a")
    pool = open_pool(warm=0)
    before = pool.stats().started
    (session := pool.get("a")).reset()
    assert pool.stats().started == before + 1
    assert (session.run("'mine' in dir()").value, session.files.list()) == ("False", [])


def test_cap_and_expiry_drop_the_oldest_and_its_key_is_told(open_pool, store):
    with open_pool(store_size="1m", max_sessions=1) as pool:
        for key in ("old", "new"):
            pool.lease(key).run("mine = bytes(600_000)")

    with open_pool() as pool:
        assert pool.get("old") is None
        assert pool.get("new") is not None
        with pool.lease("old") as session:
            result = session.run("1")
            session.close()
    assert result.state == "lost"
    assert "dropped to make room" in result.notice

    store.make_older(100)
    assert open_pool(store_expiry=50).get("new") is None
    assert store.blobs() == {}


@folder_only
def test_folder_is_private_and_anothers_file_in_it_neither_counts_nor_goes(open_pool, store):
    open_pool(warm=0).close()
    (theirs := store.location / "not ours").write_bytes(bytes(2_000_000))
    with open_pool(store_size="1m") as pool:
        remember(pool.lease("a"), "a")

    home = store.location / home_of("a")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (store.location, home)} == {0o700}
    assert {stat.S_IMODE(file.stat().st_mode) for file in home.iterdir()} == {0o600}
    assert theirs.exists()


UNSAVABLE = "import os; os.register_at_fork(after_in_child=os.abort)"


def test_variables_that_cannot_be_saved_sleep_as_of_the_automatic_checkpoint(open_pool):
    with open_pool(checkpoints=True) as pool:
        remember(session := pool.lease("a"), "a")
        eventually(lambda: session._core._autosave.is_settled)
        assert session.run(f"mine = 'later'; open('mine', 'w').write(mine)\n{UNSAVABLE}").ok

    result = recall(open_pool().lease("a"))
    assert (result.stdout, result.state) == ("a later", "restored")
    assert "as they were 1 finished cell ago" in result.notice


def test_loss_is_still_a_loss_after_a_second_sleep(open_pool):
    with open_pool() as pool:
        remember(session := pool.lease("a"), "a")
        assert session.run(UNSAVABLE).ok
    with open_pool() as pool:
        pool.lease("a")

    result = open_pool().lease("a").run("open('mine').read()")
    assert (result.value, result.state, result.workspace) == ("'a'", "lost", "restored")
    assert result.notice == (
        "Variables and imports are gone: they could not be saved, because saving them was cut off."
    )


def test_key_is_told_of_a_state_that_was_too_large_to_store(open_pool):
    with open_pool(store_size="1k") as pool:
        assert pool.lease("a").run("mine = bytes(2000)").ok

    result = open_pool().lease("a").run("1")
    assert result.state == "lost"
    assert "dropped" in result.notice


def test_corrupt_state_is_refused_and_stays(open_pool, store):
    with open_pool() as pool:
        remember(pool.lease("a"), "a")
    blob = max(store.blobs(), key=store.blobs().get)
    store.write_blob(blob, damaged := store.read_blob(blob)[:-9])

    with open_pool() as pool:
        with pytest.raises(ValueError, match=f"{store.where(blob)} is cut short"):
            pool.lease("a")
        assert pool.stats().leased == 0
    assert store.read_blob(blob) == damaged


def test_exit_saves_and_a_kill_falls_back_to_that_and_says_so(open_pool, store):
    def program(*lines):
        options = f"warm=1, preload=(), store={str(store.location)!r}"
        start = f"import os, kernelpool; pool = kernelpool.Pool({options})"
        return subprocess.run([sys.executable, "-c", "\n".join([start, *lines])]).returncode

    assert program("pool.lease('a').run('x = 1')") == 0
    assert program("pool.lease('a').run('x = 2')", "os.kill(os.getpid(), 9)") == -signal.SIGKILL

    result = open_pool().lease("a").run("x")
    assert result.value == "1"
    assert "what later cells did is gone" in result.notice


def test_lifetime_goes_on_while_a_session_sleeps(open_pool):
    with open_pool() as pool:
        remember(pool.lease("a"), "a")
        born = time.time()

    pool = open_pool(max_lifetime=3)
    eventually(lambda: time.time() > born + 3)
    result = recall(pool.lease("a"))
    assert (result.error.name, result.state) == ("NameError", "lost")
    assert "lifetime" in result.notice


@folder_only
def test_folder_that_anyone_can_write_to_is_refused(open_pool, store):
    store.location.mkdir()
    store.location.chmod(0o777)
    with pytest.raises(ValueError, match="not by everyone"):
        open_pool()
