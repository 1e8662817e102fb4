"""Making, finding and losing a snapshot, each in a cache of its own."""

import dataclasses
import logging
import os
import shutil
import subprocess
import sys

import pytest

from kernelpool import BackendError, Limits, snapshot
from kernelpool.kernel import launch
from kernelpool.snapshot import cache, making, recipe
from support.cells import evaluate
from support.copies import IS_COPY


@pytest.fixture(scope="module")
def pool_options(pool_options):
    return pool_options | {"warm": 0, "backend": "docker"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield tmp_path / "kernelpool" / "snapshots"
    shutil.rmtree(tmp_path)


def is_copy(pool):
    with pool.lease() as session:
        return evaluate(session, IS_COPY)


def reasons(caplog):
    return [record.message for record in caplog.records if "without a snapshot" in record.message]


def test_racing_processes_make_it_once_and_other_limits_and_secrets_share_it(folder, make_pool):
    program = """
import logging, kernelpool
logging.basicConfig(level=logging.INFO)
secrets = {"env": {"A_TOKEN": "env-" + "secret"}, "setup": "KEY = 'setup-" + "secret'"}
kernelpool.Pool(warm=0, preload=(), snapshot=True, backend="docker", **secrets).close()
"""
    command = [sys.executable, "-c", program]
    racers = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(3)]
    logs = "".join(racer.communicate()[1] for racer in racers)
    assert [racer.returncode for racer in racers] == [0] * 3, logs
    assert logs.count("Making a startup snapshot") == 1

    [file] = folder.glob("*.snapshot")
    made = file.stat().st_mtime_ns
    limits = Limits("96m", cpus=0.5, pids=16, open_files=32, output=100)
    assert is_copy(make_pool(limits=limits, preload=["wave"]))
    assert [each.stat().st_mtime_ns for each in folder.glob("*.snapshot")] == [made]
    stored = b"".join(each.read_bytes() for each in folder.iterdir())
    assert b"env-secret" not in stored and b"setup-secret" not in stored


def test_file_that_is_removed_or_changed_costs_no_lease(folder, make_pool, caplog):
    for harm in (os.unlink, os.utime):
        caplog.clear()
        pool = make_pool(snapshot=True)  # the second time, it is made again
        [file] = folder.glob("*.snapshot")
        with pool.lease() as running:
            harm(file)
            assert [is_copy(pool), is_copy(pool)] == [False, False]
            assert evaluate(running, IS_COPY)
        assert pool.stats().snapshot == f"off: {file} was removed or changed"
        assert (len(reasons(caplog)), pool.stats().start_failures) == (1, 0)
    assert is_copy(make_pool())


def test_copies_that_cannot_start_are_given_up_and_the_file_is_made_again(
    folder, make_pool, caplog
):
    """Damage that leaves the size and the time as they were."""
    make_pool().close()
    [file] = folder.glob("*.snapshot")
    before = file.stat()
    file.chmod(0o755)
    with file.open("r+b") as stream:
        stream.seek(2**21)
        stream.write(bytes(before.st_size - 2**21))
    file.chmod(0o555)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    pool = make_pool()
    assert [is_copy(pool), is_copy(pool)] == [False, False]
    assert pool.stats().snapshot.startswith("off: a copy did not start")
    assert len(reasons(caplog)) == 1
    assert is_copy(make_pool())

    dies_after_its_first_cell = """
import os, _kernelpool.operations
if 'snapshot' in os.readlink('/proc/self/exe'):
    _kernelpool.operations.perform = lambda *_: os.abort()
"""
    pool = make_pool(setup=dies_after_its_first_cell)
    assert (is_copy(pool), pool.stats().start_failures) == (False, 0)


def test_snapshot_that_fails_the_self_test_is_not_used_nor_tried_again_at_once(
    folder, make_pool, monkeypatch, caplog
):
    sources = dict(launch.template_sources())
    sources["_kernelpool.snapshot.identity"] += "\nIdentity.renew = lambda *_: None"
    monkeypatch.setattr(launch, "template_sources", lambda: sources)
    caplog.set_level(logging.INFO, "kernelpool")

    assert not is_copy(make_pool())
    with pytest.raises(BackendError, match="two copies drew the same random numbers"):
        make_pool(snapshot=True)
    assert caplog.text.count("Making a startup snapshot") == 1
    assert not list(folder.glob("*.snapshot"))


def test_thread_from_an_import_means_no_snapshot(make_pool, monkeypatch):
    monkeypatch.setattr(recipe, "_REVIEWED", {"polars"})
    with pytest.raises(BackendError, match=r"a thread \(.*\) was started while the kernel loaded"):
        make_pool(snapshot=True, preload=["polars"])


def test_image_that_was_made_again_gets_no_snapshot_of_the_old_one(make_pool):
    pool = make_pool(snapshot=True)
    backend = pool._core.profiles["default"].backend
    backend._image = dataclasses.replace(backend._image, id=backend._image.name)
    assert not is_copy(pool)
    assert pool.stats().snapshot == "off: the image was made again"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("write_all(1, b'Traceback (most recent call last)')", "sent a frame of unknown kind"),
        ("send(frames.DONE, {'modules': [1], 'environment': [], 'paths': []})", "malformed report"),
        (
            "send(frames.DONE, GOOD)\n    while 1: send(frames.DATA, 'x' * 99999)",
            "too large a file",
        ),
        ("send(frames.DONE, GOOD); sys.exit('no more')", r"ended early \(no more\)"),
    ],
    ids=["garbage", "report", "endless", "short"],
)
def test_template_that_misbehaves_leaves_no_file(fault, reason, folder, make_pool, monkeypatch):
    template = f"""
import sys
from .. import frames
from ..system import write_all
GOOD = dict(modules=[], environment=[], paths=[])
def send(kind, value): write_all(1, frames.encode(kind, body=frames.dump(value)))
def main(receive):
    receive()
    {fault}
    sys.stdin.read()
"""
    sources = launch.template_sources() | {"_kernelpool.snapshot.template": template}
    monkeypatch.setattr(launch, "template_sources", lambda: sources)
    monkeypatch.setattr(making, "MAX_SIZE", 2**20)
    with pytest.raises(BackendError, match=reason):
        make_pool(snapshot=True)
    assert not list(folder.glob("*.snapshot"))


@pytest.mark.parametrize("level", [".", "..", "../.."])
def test_cache_that_others_can_change_is_neither_used_nor_pruned(level, folder, make_pool):
    folder.mkdir(0o700, parents=True)
    (folder / "theirs.json").write_text("kept")
    shared = (folder / level).resolve()
    shared.chmod(0o777)
    with pytest.raises(BackendError, match=f"others can change {shared};"):
        make_pool(snapshot=True)
    snapshot.prune()
    assert (folder / "theirs.json").read_text() == "kept"


@pytest.mark.parametrize(
    ("exists", "reason"), [(True, "has other files than the pool"), (False, "cannot mount")]
)
def test_engine_that_has_another_file_or_none_at_the_same_path_gets_no_snapshot(
    exists, reason, make_pool, monkeypatch
):
    """As the host's engine may, for a pool that runs in a container."""
    copy_spec = making.copy_spec

    def as_the_engine_sees_it(spec, path, image):
        other = path.with_name(f"{path.name}.other")
        if exists:
            other.write_text("not the pool's")
            other.chmod(0o555)
        return copy_spec(spec, other, image)

    monkeypatch.setattr(making, "copy_spec", as_the_engine_sees_it)
    with pytest.raises(BackendError, match=f"the engine {reason}"):
        make_pool(snapshot=True)


async def test_maker_that_never_finishes_is_not_waited_for_for_ever(monkeypatch):
    monkeypatch.setattr(cache, "WAIT_SECONDS", 0)
    async with cache.entry("key"):
        with pytest.raises(recipe.SnapshotFailed, match="another process has had"):
            await cache.entry("key").__aenter__()


async def test_prune_removes_the_stale_and_none_that_is_open(folder, monkeypatch):
    async def make(key, days_old=0):
        async with cache.entry(key) as entry:
            entry.create().close()
            made = entry.keep(cache.Contents([], [], []))
        used = entry.path.stat().st_mtime - days_old * 24 * 3600
        os.utime(folder / f"{key}.json", (used, used))
        return made

    monkeypatch.setattr(cache, "MOST_UNUSED", 2)
    in_use = await make("in-use", days_old=30)
    for key, days_old in {"new": 0, "recent": 1, "third": 2, "old": 8}.items():
        (await make(key, days_old)).close()
    with monkeypatch.context() as patch:
        patch.setattr(cache, "boot_id", lambda: "an earlier one")
        (await make("rebooted")).close()
    async with cache.entry("abandoned") as entry:
        entry.create().close()
    async with cache.entry("being-made") as entry:
        entry.create().close()
        removed = snapshot.prune()

    assert {path.stem for path in removed} == {"third", "old", "rebooted", "abandoned"}
    assert {path.stem for path in folder.iterdir()} == {"in-use", "new", "recent", "being-made"}
    in_use.close()
