"""Sleep, forks and the store move only what they must of a workspace on disk."""

import asyncio
import hashlib
import os
import tempfile
from collections import Counter

import pytest

from kernelpool import BackendError, FileInfo
from kernelpool.backends.volumes import loop
from kernelpool.kernel import Kernel
from kernelpool.kernel.transfer import SandboxEnded
from kernelpool.session.recovery.carryover import Carryover
from kernelpool.session.workspace import host_copy
from support.cells import evaluate
from support.disks import Disk
from support.stores import folder_only
from support.waiting import eventually

FILL = """
import os
os.makedirs('d/empty'); open('d/nothing', 'w').close()
open('big', 'wb').write(os.urandom(21_000_001))
for n in range(1500): open(f'd/{n}', 'wb').write(os.urandom(n * 7))
"""
DIGEST = """
import hashlib, pathlib
_files = sorted(path for path in pathlib.Path().rglob('*') if path.name[0] != '.')
_all = b''.join(bytes(p) + (p.read_bytes() if p.is_file() else b'/') for p in _files)
_all = hashlib.sha256(_all).hexdigest(); _all
"""


@pytest.fixture
def open_pool(make_pool, disk_options, store):
    return lambda **options: make_pool(**disk_options | {"store": store.location} | options)


@pytest.fixture(autouse=True)
def small_temporary_folder(tmp_path, monkeypatch):
    with Disk(tmp_path / "tmp", "2m") as small:
        monkeypatch.setattr(tempfile, "tempdir", str(small.path))
        yield


@pytest.fixture
def asked(monkeypatch):
    """The bytes that have been read from sandboxes, and the whole listings."""
    counts, call = Counter(), Kernel.call

    def counting(self, op, body=b"", **arguments):
        counts[op] += arguments.get("size", 1)
        return call(self, op, body, **arguments)

    monkeypatch.setattr(Kernel, "call", counting)
    return counts


def saved(session):
    eventually(lambda: session._core._autosave.is_settled)


def stored_bytes(store):
    return sum(store.blobs().values())


def test_sleep_needs_no_temporary_copy_and_the_next_one_reads_only_changes(open_pool, store, asked):
    with open_pool() as pool:
        evaluate(pool.lease("a"), FILL)
        digest = evaluate(pool.lease("a"), DIGEST)
    assert 28_800_000 < stored_bytes(store) < 29_100_000
    with open_pool() as pool:
        session = pool.lease("a")
        result = session.run(DIGEST)
        assert (result.value, result.workspace, result.files) == (repr(digest), "restored", [])
        evaluate(session, "open('d/700', 'w').write('new'); os.remove('d/1400')")
        digest = evaluate(session, DIGEST)
        asked.clear()
    assert 0 < asked["read"] < 5_000_000
    assert stored_bytes(store) < 29_100_000
    assert evaluate(open_pool().lease("a"), DIGEST) == digest


def test_automatic_saves_and_file_calls_neither_list_nor_read_the_rest(open_pool, store, asked):
    with open_pool(checkpoints=True) as pool:
        session = pool.lease("a")
        for code in (FILL, "1"):
            evaluate(session, code)
            saved(session)
        asked.clear()
        session.files.write("new/f", "durable")
        assert any(b"durable" in store.read_blob(blob) for blob in store.blobs())
        session.files.remove("d/9")
        evaluate(session, "os.rename('new', 'moved'); open('d/5', 'a').write('x')")
        saved(session)
        assert asked["list"] == 0 < asked["read"] < 1000
        digest = evaluate(session, DIGEST)
        saved(session)
        crashed = store.copy()  # as a kill would leave it
        session.reset()
        assert stored_bytes(store) < 10_000
    assert evaluate(open_pool(store=crashed).lease("a"), DIGEST) == digest


@folder_only
def test_write_through_a_memory_map_is_saved_at_sleep(open_pool):
    with open_pool(checkpoints=True) as pool:
        session = pool.lease("a")
        session.files.write("f", bytes(5_000_000))
        evaluate(session, "import mmap, os; m = mmap.mmap(os.open('f', os.O_RDWR), 0); m[0] = 1")
        saved(session)
        evaluate(session, "m[1] = 2")
    assert open_pool().get("a").files.read("f")[:3] == b"\1\2\0"


@folder_only
def test_sandbox_that_dies_while_the_closing_pool_saves_it_keeps_its_files(open_pool, monkeypatch):
    fetch, collect = host_copy._fetch, Carryover.collect

    async def die_once(transfer, *_):
        monkeypatch.setattr(host_copy, "_fetch", fetch)
        await transfer.kernel.stop()
        raise SandboxEnded("The sandbox has ended.")

    async def collect_late(*arguments):
        await asyncio.sleep(0.3)  # so that the save fails before the volume is taken over
        await collect(*arguments)

    with open_pool() as pool:
        pool.lease("a").files.write("f", "kept")
        monkeypatch.setattr(Carryover, "collect", collect_late)
        monkeypatch.setattr(host_copy, "_fetch", die_once)
    assert open_pool().get("a").files.read("f") == b"kept"


@folder_only
def test_session_whose_kernel_has_just_died_sleeps_with_its_files(open_pool):
    with open_pool() as pool:
        session = pool.lease("a")
        session.files.write("f", "kept")
        session.run("import os, threading; threading.Timer(0.2, os._exit, [1]).start()")
        eventually(lambda: session.sandbox_id is None)
    result = open_pool().lease("a").run("open('f').read()")
    assert (result.value, result.state, result.workspace) == ("'kept'", "lost", "restored")


@pytest.mark.parametrize("checkpoints", [False, True])
def test_fork_streams_from_sandbox_to_sandbox_and_outlives_its_original(open_pool, checkpoints):
    with open_pool(checkpoints=checkpoints) as pool:
        session = pool.lease()
        evaluate(session, FILL)
        digest = evaluate(session, DIGEST)
        fork = session.fork("b")
        session.close()
        assert evaluate(fork, DIGEST) == digest
    blob = open_pool().get("b").files.read("big")
    assert len(blob) == 21_000_001


@folder_only
def test_full_store_is_an_error_and_keeps_no_part_of_the_file(open_pool, store):
    with Disk(store.location, "12m"), open_pool(checkpoints=True) as pool:
        session = pool.lease("a")
        with pytest.raises(BackendError, match="No space left"):
            session.files.write("big", os.urandom(20_000_000))
        assert "would not survive" in session.run("1").notice
        session.files.remove("big")
        saved(session)
        assert stored_bytes(store) < 100_000


def test_damaged_blob_is_named_at_each_call_and_nothing_is_overwritten(open_pool, store):
    data = os.urandom(1_000_000)
    with open_pool() as pool:
        pool.lease("a").files.write("f", data)
    store.write_blob(blob := hashlib.sha256(data).hexdigest(), data[::-1])
    with open_pool() as pool:
        for _ in range(2):
            with pytest.raises(ValueError, match="checksum"):
                pool.lease("a").run("1")
    store.write_blob(blob, data)
    assert open_pool().lease("a").files.read("f") == data


@folder_only
def test_mount_on_the_workspaces_own_disk_is_neither_listed_nor_saved(
    open_pool, store, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "available", lambda: False)
    (shared := tmp_path / "shared").mkdir(0o755)
    (shared / "theirs").write_bytes(bytes(500_000))
    with open_pool(mounts={shared: "/workspace/data"}) as pool:
        session = pool.lease("a")
        result = session.run("import os; open('mine', 'w').close(); os.listdir('data')")
        assert result.value == "['theirs']"
        assert result.files == session.files.list() == [FileInfo("mine", 0)]
    assert stored_bytes(store) < 100_000
