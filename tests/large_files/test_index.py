"""The guest's index of the workspace, on a real folder of the host, against a walk of it."""

import json
import mmap
import os
import random
import shutil
import stat
import sys

import pytest

from kernelpool.kernel_image.guest import index, inotify, workspace
from kernelpool.kernel_image.guest.changes import Changes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the guest is for Linux")


def fill(root, count):
    for number in range(count):
        (root / f"f{number}").write_text("x")


def since(changes, mark):
    meta, body = changes.since(b'{"paths": []}', mark, mark + 1)
    return {row[0]: row[1:] for row in json.loads(body)["rows"]} if meta else None


def contents(root):
    found = ((str(path.relative_to(root)), path.lstat()) for path in root.rglob("*"))
    return {
        name: (info.st_ino, info.st_size, info.st_mtime_ns) if stat.S_ISREG(info.st_mode) else None
        for name, info in found
    }


def disturb(root, chance, number):
    def path():
        return root.joinpath(*chance.choices("abc", k=chance.randint(1, 3)))

    def append(file):
        with file.open("a") as opened:
            opened.write("x")
        os.utime(file, ns=(number, number))

    actions = (
        *[lambda: append(path())] * 3,
        *[lambda: path().mkdir(parents=True)] * 2,
        lambda: path().rename(path()),
        lambda: path().unlink(),
        lambda: shutil.rmtree(path()),
        lambda: path().symlink_to("nowhere/at/all"),
    )
    try:
        chance.choice(actions)()
    except OSError:
        return


@pytest.mark.parametrize("watches", [10**6, 2, 0], ids=["watched", "partly", "unwatched"])
def test_changes_match_a_walk_after_random_steps(tmp_path, monkeypatch, watches):
    watch = inotify.Inotify.watch
    monkeypatch.setattr(
        inotify.Inotify, "watch", lambda self, at: len(at) < watches and watch(self, at)
    )
    fill(tmp_path, 6)
    changes, chance = Changes(str(tmp_path), 1000, 1024), random.Random(watches)
    before = contents(tmp_path)
    assert since(changes, 0) is None
    for turn in range(1, 150):
        for step in range(chance.randint(1, 6)):
            disturb(tmp_path, chance, turn * 10 + step)
        now, rows = contents(tmp_path), since(changes, turn)
        new = {name for name, state in now.items() if before.get(name, 0) != state}
        assert changes.take() == sorted((name, now[name][1]) for name in new if now[name])
        if watches:
            assert new | (before.keys() - now.keys()) <= rows.keys()
            assert all(bool(row[0]) == (name in now) for name, row in rows.items())
        before = now


def test_one_change_beside_many_files_looks_at_no_other(tmp_path, monkeypatch):
    fill(tmp_path, 2000)
    changes, looked, lstat = Changes(str(tmp_path), 10_000, 1024), [], os.lstat
    since(changes, 0)
    monkeypatch.setattr(index.os, "lstat", lambda path: looked.append(path) or lstat(path))
    assert (changes.take(), since(changes, 1), looked) == ([], {}, [])
    (tmp_path / "f7").write_text("longer")
    assert (changes.take(), list(since(changes, 2))) == ([("f7", 6)], ["f7"])
    assert set(looked) == {f"{tmp_path}/f7"}
    assert since(changes, 2) is None  # the host has missed an answer


def test_more_events_than_linux_queues_lose_no_change(tmp_path):
    fill(tmp_path, 6)
    changes = Changes(str(tmp_path), 1000, 1024)
    with open("/proc/sys/fs/inotify/max_queued_events") as limit:
        for number in range(int(limit.read()) + 1):
            os.chmod(tmp_path / f"f{number % 2}", 0o644)
    (tmp_path / "last").write_text("x")
    assert changes.take() == [("last", 1)]


def test_write_through_a_hard_link_changes_both_names(tmp_path):
    fill(tmp_path, 6)
    changes = Changes(str(tmp_path), 1000, 1024)
    os.link(tmp_path / "f0", tmp_path / "twin")
    changes.take()
    (tmp_path / "twin").write_text("xy")
    assert changes.take() == [("f0", 2), ("twin", 2)]


def test_write_through_a_hard_link_that_is_then_removed_changes_the_other_name(tmp_path):
    fill(tmp_path, 6)
    changes = Changes(str(tmp_path), 1000, 1024)
    since(changes, 0)
    os.link(tmp_path / "f0", tmp_path / "twin")
    (tmp_path / "twin").write_text("xy")
    (tmp_path / "twin").unlink()
    assert changes.take() == [("f0", 2)]
    assert since(changes, 1)["f0"][1] == 2


def test_file_that_is_mapped_for_writing_is_always_listed_and_marked(tmp_path, monkeypatch):
    fill(tmp_path, 6)
    monkeypatch.setattr(workspace, "_TICK_NS", 0)
    changes = Changes(str(tmp_path), 1000, 1024)
    since(changes, 0)
    with open(tmp_path / "f0", "r+b") as file, mmap.mmap(file.fileno(), 0):
        assert [since(changes, mark)["f0"][-1] % 2 for mark in (1, 2)] == [1, 1]
    assert since(changes, 3)["f0"][-1] % 2 == 0


def test_what_an_earlier_sandbox_left_is_removed_only_if_it_was_temporary(tmp_path):
    (tmp_path / ".tmp").mkdir()
    theirs = [".tmp/notes", "duckdb_temp_results.csv"]
    for name in [*theirs, ".tmp/duckdb_temp_storage_S32K-0.tmp", ".kernelpool-partial-3"]:
        (tmp_path / name).write_text("x")
    assert Changes(str(tmp_path), 1000, 1024).take() == []
    assert contents(tmp_path).keys() == {".tmp", *theirs}
