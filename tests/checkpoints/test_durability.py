"""What was acknowledged is kept, or its loss is reported."""

import asyncio
import errno
import hashlib
import itertools
import json
import logging
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest

from kernelpool import BackendError, Closed, FileInfo, Limits, connect
from kernelpool.kernel import Kernel
from kernelpool.kernel.transfer import Transfer
from kernelpool.store import record
from support.disks import Disk
from support.server import TOKEN, Server
from support.stores import folder_only
from support.waiting import eventually

OWNER = """
import os, sys, time, kernelpool
pool = kernelpool.Pool(warm=0, preload=(), store=sys.argv[1], checkpoints={checkpoints})
def saved(session):
    while not session._core._autosave.is_settled: time.sleep(0.01)
{program}
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def disk(store):
    with Disk(store.location, "8m") as disk:
        yield disk


@pytest.fixture
def killed(store):
    def run(program, checkpoints=True):
        code = OWNER.format(program=program, checkpoints=checkpoints)
        ended = subprocess.run([sys.executable, "-c", code, store.location])
        assert ended.returncode == -signal.SIGKILL

    return run


def saved(session):
    eventually(lambda: session._core._autosave.is_settled)


def on_loop(session, coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, session._core._loop).result(60)


def has_stamp(session, path):
    return session._core.slot.recovery.files.entries[path][0].stamp


def test_kill_keeps_cells_file_calls_a_reset_and_a_close(killed, open_pool):
    killed("""
a, wiped, closed = map(pool.lease, ["a", "wiped", "closed"])
for session in (a, wiped, closed):
    session.files.write("early", "1")
    session.run("x = 7")
    saved(session)
wiped.reset()
closed.close()
if not os.fork():  # a child that outlives its parent must not hold the keys
    time.sleep(20)
    os._exit(0)
a.files.remove("early")
a.files.write("late", "2")
""")
    pool = open_pool(checkpoints=True)

    result = pool.lease("a").run("import os; x, os.listdir()")
    assert (result.value, result.state, result.workspace) == ("(7, ['late'])", *["restored"] * 2)
    assert "after the cell `x = 7`" in result.notice
    assert not result.new_session
    result = pool.lease("wiped").run("import os; 'x' in dir(), os.listdir()")
    assert (result.value, result.state) == ("(False, [])", "lost")
    assert pool.get("closed") is None


def test_cells_that_never_pause_are_saved_all_the_same(killed, open_pool):
    killed("""
session = pool.lease("a")
session.run("n = 0")
first = None
while True:  # until the store has had the variables of two of these cells
    session.run("n += 1")
    held = session._core.slot.recovery.variables
    first = first or held
    if held is not first and session._core._autosave._saved > 1 and session._core._store._has_state:
        break
""")
    assert int(open_pool().lease("a").run("n").value) > 0


def test_kill_without_checkpoints_is_a_loss_and_a_reset_stays_one(killed, open_pool):
    with open_pool() as pool:
        pool.lease("wiped").run("x = 7")
    killed("pool.lease('a').run('x = 7'); pool.lease('wiped').reset()", checkpoints=False)

    pool = open_pool()
    for key in ("a", "wiped"):
        result = pool.lease(key).run("x")
        assert (result.error.name, result.state, result.workspace) == ("NameError", "lost", "lost")
        assert "stopped without saving" in result.notice
        assert result.new_session
        assert pool.lease(key).run("1").notice is None


@folder_only
def test_full_disk_is_an_error_or_a_notice_and_then_a_loss(disk, open_pool, caplog):
    with open_pool(checkpoints=True) as pool:
        session = pool.lease("a")
        session.run("x = 'old'")
        saved(session)
        disk.fill()
        session.run("x = 'new'")
        notice = eventually(lambda: session.run("1").notice)
        assert "No space left on device" in notice and "would not survive a restart" in notice
        assert session.run("1").notice is None
        with pytest.raises(BackendError, match="could not be written: No space left"):
            session.files.write("f", "x")
        pool.lease("born on a full disk").run("x = 1")
    assert "lost as the pool closed" in caplog.text
    disk.repair()

    pool = open_pool()
    older, empty = (pool.lease(key).run("x") for key in ("a", "born on a full disk"))
    assert (older.value, older.state, empty.state) == ("'old'", "lost", "lost")
    assert all("could not be written to the store" in each.notice for each in (older, empty))


@folder_only
def test_saving_resumes_unaided_and_a_reset_needs_no_room(disk, open_pool, store):
    pool = open_pool(checkpoints=True)
    session = pool.lease("a")
    session.run("x = 1")
    saved(session)
    disk.fill()
    session.reset()
    assert store.blobs() == {}
    session.run("import os; x = os.urandom(500_000)")
    eventually(lambda: list(disk.path.glob("*/unsaved")))
    disk.repair()
    saved(session)
    assert sum(store.blobs().values()) > 500_000
    assert not list(disk.path.glob("*/unsaved"))


@folder_only
def test_read_only_store_refuses_each_change_and_still_serves_files(disk, open_pool):
    with open_pool() as pool:
        pool.lease("sleeper").files.write("f", "still here")
    pool = open_pool()
    session = pool.lease("a")
    session.run("x = 1")
    sleeper = pool.get("sleeper")
    disk.make_read_only()

    calls = (session.close, session.reset, sleeper.close, sleeper.reset, lambda: pool.lease("b"))
    for call in calls:
        with pytest.raises(BackendError, match=f"{disk.path}.*Read-only file system"):
            call()
    assert (session.run("x").value, sleeper.files.read("f")) == ("1", b"still here")
    assert pool.stats().leased == 1

    disk.repair()
    session.close()
    sleeper.close()
    assert list(disk.path.iterdir()) == []


def test_small_temporary_folder_costs_no_healthy_sandbox(tmp_path, open_pool, monkeypatch, caplog):
    pool = open_pool(idle_timeout=0.5)
    with Disk(tmp_path / "tmp", "4m") as small:
        monkeypatch.setattr(tempfile, "tempdir", str(small.path))
        session = pool.lease("a")
        sandbox = session.sandbox_id
        session.run("open('big', 'wb').write(b'x' * 6_000_000)")
        eventually(lambda: "stays awake" in caplog.text)
        assert "TMPDIR" in caplog.text
        with pytest.raises(OSError, match=r"No space left.*TMPDIR"):
            session.checkpoint()
        assert (session.sandbox_id, session.files.list()) == (sandbox, [FileInfo("big", 6_000_000)])
        monkeypatch.undo()
    eventually(lambda: not pool.sessions())
    assert len(session.files.read("big")) == 6_000_000


def test_write_during_the_pools_close_is_saved_or_refused(open_pool):
    pool, written = open_pool(), []
    session = pool.lease("a")

    def write(thread):
        with pytest.raises(Closed):
            for number in itertools.count():
                session.files.write(name := f"{thread}-{number}", bytes(5000))
                written.append(name)

    with ThreadPoolExecutor() as threads:
        writers = [threads.submit(write, thread) for thread in range(4)]
        eventually(lambda: len(written) > 20)
        pool.close()
    assert [writer.result() for writer in writers] == [None] * 4
    assert {file.path for file in open_pool().get("a").files.list()} == set(written)


@pytest.mark.parametrize("stalls", [False, True])
def test_write_is_made_again_if_its_sandbox_ends_before_it_is_saved(stalls, open_pool, monkeypatch):
    session = open_pool(checkpoints=True).lease("a")
    session.files.write("data", "old")
    saved(session)
    slot, fetch, save = session._core.slot, Transfer.fetch, record.Record.save

    async def save_after_the_salvage(*arguments, **options):
        monkeypatch.setattr(record.Record, "save", save)
        await slot.salvage()
        await save(*arguments, **options)

    async def fetch_after_the_end(transfer, *arguments):
        monkeypatch.setattr(Transfer, "fetch", fetch)
        await transfer.kernel.destroy()
        if stalls:  # then the other files are saved all the same
            monkeypatch.setattr(record.Record, "save", save_after_the_salvage)
            raise TimeoutError
        await fetch(transfer, *arguments)

    monkeypatch.setattr(Transfer, "fetch", fetch_after_the_end)
    first = session.sandbox_id
    session.files.write("data", "new")

    assert session.files.read("data") == b"new"
    assert session.sandbox_id != first


def test_loss_between_two_harmless_crashes_is_reported(make_pool):
    session = make_pool().lease()
    slot = session._core.slot

    def end_sandbox(how):
        on_loop(session, how(slot.kernel))
        session.files.list()

    session.files.write("data", "x")
    end_sandbox(Kernel.stop)
    end_sandbox(Kernel.destroy)
    end_sandbox(Kernel.stop)

    result = session.run("import os; os.listdir()")
    assert (result.value, result.workspace) == ("[]", "lost")
    assert "the files in /workspace are gone" in result.notice


@pytest.mark.parametrize("stalls", [False, True])
def test_file_that_is_renamed_as_its_sandbox_ends_is_kept_or_named(stalls, open_pool, monkeypatch):
    session = open_pool(checkpoints=True).lease("a")
    session.files.write("draft", "x")
    saved(session)
    slot, fetch, ended = session._core.slot, Transfer.fetch, threading.Event()

    async def fetch_after_the_end(transfer, *arguments):
        monkeypatch.setattr(Transfer, "fetch", fetch)
        slot.salvage()
        await transfer.kernel.destroy()
        ended.set()
        if stalls:
            raise TimeoutError
        await fetch(transfer, *arguments)

    monkeypatch.setattr(Transfer, "fetch", fetch_after_the_end)
    session.run("import os; os.rename('draft', 'final')")
    assert ended.wait(60)

    result = session.run("import os; os.listdir()")
    if stalls:
        assert (result.value, result.workspace) == ("[]", "lost")
        assert "could not be kept: final" in result.notice
    else:
        assert (result.value, result.workspace) == ("['draft']", "restored")


@pytest.mark.parametrize("size", [None, "64m"])
def test_reset_that_is_written_after_it_raised_costs_no_file(size, open_pool, store, monkeypatch):
    options = {"checkpoints": True, "limits": Limits(memory="512m", disk=size)}
    pool, thaw, written = open_pool(**options), threading.Event(), threading.Event()
    session = pool.lease("a")
    session.files.write("data", "mine")
    # A file that is too new to have a stamp would be copied again in any case.
    eventually(lambda: session.files.write("other", "x") or has_stamp(session, "data"))
    saved(session)
    claim = session._core._store._record._claim
    write = claim._write_manifest

    def hang(manifest):
        thaw.wait()
        write(manifest)
        written.set()

    monkeypatch.setattr(claim, "_write_manifest", hang)
    with monkeypatch.context() as patch:
        patch.setattr(record, "ANSWER_SECONDS", 1)
        with pytest.raises(BackendError, match="did not answer in time"):
            session.reset()
    thaw.set()
    assert written.wait(60)

    saved(session)
    assert json.loads(store.read_manifest().splitlines()[1])["streams"]["files"]
    pool.close()
    assert open_pool(**options).get("a").files.read("data") == b"mine"


def test_write_after_a_cancelled_reset_is_not_wiped_by_it(open_pool, monkeypatch):
    session = open_pool().lease("a")
    core, save = session._core, record.Record.save

    async def cancel_a_reset_and_write():
        saving, thaw = asyncio.Event(), asyncio.Event()

        async def slow_save(*arguments, **options):
            saving.set()
            await thaw.wait()
            await save(*arguments, **options)

        monkeypatch.setattr(record.Record, "save", slow_save)
        resetting = asyncio.create_task(core.reset())
        await saving.wait()
        resetting.cancel()
        await asyncio.wait([resetting])
        writing = asyncio.create_task(core.files.write("data", "x"))
        await core.slot.kernel.call("echo")  # by now the write has been sent, unless it waits
        await core.slot.kernel.call("echo")
        thaw.set()
        await writing

    on_loop(session, cancel_a_reset_and_write())
    assert session.run("import os; os.listdir()").value == "['data']"


def test_reset_that_fails_hides_no_loss_of_a_further_kernel(open_pool, monkeypatch):
    with open_pool() as pool:
        pool.lease("a").run("x=7", language="bash")
    session = open_pool().lease("a")
    session.run("1")

    def refuse(manifest):
        raise OSError(errno.EROFS, "Read-only file system")

    with monkeypatch.context() as patch:
        patch.setattr(session._core._store._record._claim, "_write_manifest", refuse)
        with pytest.raises(BackendError, match="Read-only"):
            session.reset()

    result = session.run("echo $x", language="bash")
    assert (result.stdout, result.state) == ("\n", "lost")


def test_key_has_one_owner_and_an_old_handle_never_reaches_its_next_session(open_pool):
    first, second = open_pool(max_sessions=1), open_pool()
    old = first.lease("a")
    old.run("x = 1")
    for call in (lambda: second.lease("a"), second.get("a").files.list, second.get("a").close):
        with pytest.raises(BackendError, match="Another pool"):
            call()
    assert second.sessions(asleep=True) == []

    first.lease().close()  # which puts the other to sleep
    session = second.lease("a")
    assert session.run("x").value == "1"
    session.close()
    second.lease("a").run("x = 2")
    second.close()
    old.close()
    with pytest.raises(Closed, match="newer one"):
        old.run("x")
    assert first.lease("a").run("x").value == "2"


def test_old_or_made_up_lease_is_gone_also_across_a_restart(store, pool_options):
    def status(server, method, lease):
        return server.http.request(
            method, "/v1/sessions/a", headers={"Kernelpool-Lease": lease}
        ).status_code

    def lease(server):
        return server.http.post("/v1/sessions", json={"key": "a"}).json()["lease"]

    with Server(**pool_options, store=store.location) as server:
        old = lease(server)
        assert status(server, "DELETE", old) == 204
        new = lease(server)
        server.http.put("/v1/sessions/a/files/f", content=b"mine")
        assert status(server, "DELETE", "0" * 16) == 410
    with Server(**pool_options | {"warm": 0}, store=store.location) as server:
        for wrong, method in itertools.product((old, "0" * 16), ("GET", "DELETE")):
            assert status(server, method, wrong) == 410
        assert status(server, "GET", new) == 200
        with connect(server.url, token=TOKEN) as remote:
            (session,) = remote.sessions(asleep=True)
            assert (remote.sessions(), session.key, session.files.read("f")) == ([], "a", b"mine")
        assert server.http.get("/v1/sessions/a").json()["asleep"]

        store.make_older(10**9)
        for headers in ({}, {"Kernelpool-Lease": new}):
            reply = server.http.get("/v1/sessions/a/files/f", headers=headers)
            assert reply.status_code == (410 if headers else 404)
            assert "expired" in reply.json()["error"]["message"]


def test_file_call_on_an_expired_key_says_that_it_expired(make_pool):
    pool = make_pool(idle_timeout=0.3)
    pool.lease("a").files.write("f", "x")
    eventually(lambda: not pool.sessions())
    with pytest.raises(FileNotFoundError, match=r"ended after 0.3 s without use"):
        pool.lease("a").files.read("f")


def test_sleeping_session_gives_its_files_and_notebook_with_no_sandbox(open_pool, tmp_path):
    big, began = os.urandom(9_000_000), time.time()
    with open_pool() as pool:
        session = pool.lease("a")
        for path, data in {"big": big, "d/e/empty": b"", "d/small": b"s", "z": b"last"}.items():
            session.files.write(path, data)
        session.run("import time; time.sleep(0.2)")
        listings = [session.files.list(), session.files.list("d", recursive=False)]
        pool.lease("unused")

    pool = open_pool(warm=0)
    started, sessions = pool.stats().started, pool.sessions(asleep=True)
    assert sorted(session.key for session in sessions) == ["a", "unused"]
    session = pool.get("a")
    assert [session.files.list(), session.files.list("d", recursive=False)] == listings
    assert [session.files.read(path) for path in ("big", "d/e/empty", "z")] == [big, b"", b"last"]
    assert (session.files.download("d", tmp_path / "d") / "small").read_bytes() == b"s"
    for path, error in {"no": FileNotFoundError, "d": IsADirectoryError}.items():
        with pytest.raises(error):
            session.files.read(path)
    (cell,) = session.notebook().cells
    start, end = (
        datetime.strptime(moment, "%Y-%m-%dT%H:%M:%S.%f%z").timestamp()
        for moment in cell.metadata.execution.values()
    )
    assert began < start < end < time.time()
    assert end - start == pytest.approx(cell.metadata.kernelpool.seconds, abs=0.001)
    assert end - start >= 0.2
    assert (pool.stats().started, pool.sessions()) == (started, [])

    session.files.remove("z")
    assert pool.sessions() == [session]
    assert not session.run("1").new_session
    assert pool.lease("unused").run("1").new_session


def test_save_writes_what_changed(open_pool, store):
    session = open_pool(checkpoints=True).lease("a")
    session.run(
        "import os\nopen('big', 'wb').write(os.urandom(20_000_000))\n"
        "for n in range(2000): open(f'small{n}', 'wb').write(os.urandom(2000))"
    )
    saved(session)
    before = store.blobs()
    session.run("x = 1; open('small7', 'w').write('changed'); os.remove('small1500')")
    saved(session)
    after = store.blobs()

    assert sum(before.values()) > 24_000_000
    assert 0 < sum(after[name] for name in after.keys() - before.keys()) < 1_000_000
    assert sum(after.values()) < sum(before.values())


def test_change_that_keeps_a_files_size_and_time_is_saved(open_pool, store):
    session = open_pool(checkpoints=True).lease("a")
    for text in ("one", "two"):
        session.run(f"import os; open('f', 'w').write('{text}'); os.utime('f', (1, 1))")
        saved(session)
    assert hashlib.sha256(b"two").hexdigest() in store.blobs()


def test_key_whose_write_hangs_fails_in_time_and_holds_up_no_other(open_pool, monkeypatch):
    pool, hung, thaw = open_pool(checkpoints=True), threading.Event(), threading.Event()
    stuck, other = pool.lease("stuck"), pool.lease("other")
    claim = stuck._core._store._record._claim
    write = claim._write_blob

    def hang(name, data):
        hung.set()
        thaw.wait()
        write(name, data)

    monkeypatch.setattr(claim, "_write_blob", hang)
    monkeypatch.setattr(record, "ANSWER_SECONDS", 5)
    with ThreadPoolExecutor() as threads:
        writing = threads.submit(stuck.files.write, "f", "x")
        hung.wait()
        other.files.write("f", "x")
        assert "did not answer in time" in str(writing.exception())
    thaw.set()
    stuck.files.write("f", "y")


@pytest.mark.parametrize("version", [1, 2])
@folder_only
def test_frozen_store_opens_whole(version, store, open_pool, caplog):
    folder = store.location
    with tarfile.open(Path(__file__).with_name(f"store{version}.tar.gz")) as sample:
        sample.extractall(folder, filter="data")
    folder.chmod(0o700)
    for path in folder.rglob("*"):
        os.utime(path)
    check = "x, double(2), open('d/f.txt').read()"

    for first_time in (True, False):
        with open_pool(warm=0) as pool:
            asleep = pool.lease("asleep")
            assert asleep.notebook().cells[0].source.startswith("x = [1, 2]")
            results = [asleep.run(check), pool.lease("killed").run(check)]
            assert {(r.value, r.state) for r in results} == {("([1, 2], 4, 'é')", "restored")}
            assert [bool(result.notice) for result in results] == [False, first_time]
            if first_time:
                assert "dropped" in pool.lease("dropped").run("1").notice
    assert {path.suffix for path in folder.iterdir()} == {""}
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-70], "checksum"),
        (lambda data: data.replace(b'"key": "a"', b'"key": "b"'), "checksum"),
        (lambda data: data.replace(b"store 2", b"store 3"), "Upgrade kernelpool"),
    ],
)
def test_damaged_manifest_is_refused_until_its_session_is_closed(damage, message, open_pool, store):
    with open_pool() as pool:
        pool.lease("a")
    store.write_manifest(damaged := damage(store.read_manifest()))

    pool = open_pool(warm=0)
    with pytest.raises(ValueError, match=message):
        pool.lease("a")
    assert store.read_manifest() == damaged
    pool.get("a").close()
    assert store.homes() == []


def test_files_in_tmp_are_said_to_be_gone_after_a_crash_and_after_sleep(open_pool):
    gone = "Files in /tmp and ~ are gone, such as /tmp/{}."
    with open_pool() as pool:
        session = pool.lease("a")
        session.run("open('/tmp/first.csv', 'w').write('x')")
        assert gone.format("first.csv") in session.run("import os; os.abort()").notice
        session.run("open('/tmp/second.csv', 'w').write('x')")
    assert open_pool().lease("a").run("1").notice == gone.format("second.csv")


@pytest.mark.parametrize("automatic", [True, False])
def test_variable_that_cannot_be_saved_is_reported_once(automatic, make_pool, caplog):
    session = make_pool(checkpoints=automatic).lease()
    session.run("import os\nclass Bomb:\n    def __reduce__(self): os.abort()\nbomb = Bomb()")
    notices = []
    for _ in range(2):
        saved(session) if automatic else session.checkpoint()
        notices.append(session.run("1").notice)
    assert notices == [
        "These variables could not be saved, and would not survive a crash: "
        "bomb (saving it crashed). The others were saved.",
        None,
    ]
    assert caplog.text.count("saving it crashed") == 1
    assert "bomb" not in caplog.text
