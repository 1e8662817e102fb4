"""The corners of session.files and result.files. The main roads are in the contract tests."""

import errno
import os
import time
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelpool import FileInfo
from support.cells import GATED, evaluate, in_thread, running


@pytest.fixture
def files(shared_session):
    evaluate(shared_session, "import os; assert os.system('rm -rf * .[a-z]*') == 0")
    return shared_session.files


@pytest.mark.parametrize("crowd", [0, 50], ids=["few-files", "many-files"])
def test_result_files_follows_every_kind_of_change(shared_session, files, crowd):
    def changed(code):
        return [(file.path, file.size) for file in shared_session.run(code).files]

    assert len(changed(f"for n in range({crowd}): open(str(n), 'w').close()")) == crowd
    for _ in range(2):
        assert changed("pass") == []
    assert changed("os.makedirs('a/b'); open('a/b/f', 'w').write('1')") == [("a/b/f", 1)]
    assert changed("open('a/b/f').read()") == []
    assert changed("held = open('a/b/f', 'ab', 0); held.write(b'2')") == [("a/b/f", 2)]
    assert changed("held.write(b'3')") == [("a/b/f", 3)]
    assert changed("os.rename('a', 'c')") == [("c/b/f", 3)]
    assert changed("!echo 4 >> c/b/f") == [("c/b/f", 5)]
    assert changed("os.remove('c/b/f'); os.symlink('/etc/passwd', 'link')") == []
    assert changed("open('failed', 'w').close(); 1 / 0") == [("failed", 0)]


def test_write_takes_text_and_any_bytes_and_replaces(files):
    for data in ("é", b"\xc3\xa9", bytearray(b"\xc3\xa9"), memoryview(b"\xc3\xa9")):
        files.write("f", "something longer")
        files.write(Path("f"), data)
        assert files.read("./sub/../f") == b"\xc3\xa9"
    with pytest.raises(TypeError, match="bytes or text"):
        files.write("f", 5)
    assert files.list() == files.list("f") == [FileInfo("f", 2)]


def test_listed_name_that_is_not_utf8_can_be_read(shared_session, files):
    shared_session.run("open(b'caf\\xe9', 'w').write('x')")
    assert [files.read(file.path) for file in files.list()] == [b"x"]


@pytest.mark.parametrize(
    ("path", "kind"),
    [("", IsADirectoryError), (".", IsADirectoryError), ("a\0b", OSError), (b"f", TypeError)],
)
def test_path_that_names_no_file_is_refused(files, path, kind):
    with pytest.raises(kind):
        files.read(path)
    with pytest.raises(kind):
        files.write(path, "")
    assert files.list() == []


def test_workspace_itself_cannot_be_removed(files):
    with pytest.raises(PermissionError, match="reset"):
        files.remove("/workspace")


def test_links_that_a_cell_made_lead_nowhere_outside(shared_session, files):
    code = """
os.makedirs('/tmp/outside', exist_ok=True); open('/tmp/outside/f', 'w').write('secret')
os.symlink('/tmp/outside', 'door'); os.symlink('/proc/1/fd/1', 'stream'); os.symlink('loop', 'loop')
open('real', 'w').write('inside'); os.symlink('real', 'alias')
"""
    evaluate(shared_session, code)
    for path in ("door/f", "stream"):
        for call in (files.read, files.list, lambda path: files.write(path, "changed")):
            with pytest.raises(PermissionError):
                call(path)
    with pytest.raises(PermissionError):
        files.remove("door/f")
    with pytest.raises(OSError, match="loop"):
        files.read("loop")
    assert files.read("alias") == b"inside"
    files.remove("door")
    assert evaluate(shared_session, "open('/tmp/outside/f').read()") == "secret"


def test_named_pipe_is_refused_and_hangs_nothing(shared_session, files):
    evaluate(shared_session, "os.mkfifo('pipe')")
    with pytest.raises(OSError, match="Not a regular file"):
        files.read("pipe")


def test_upload_refuses_links_and_pipes_in_a_folder_before_it_sends_anything(files, tmp_path):
    (tmp_path / "secret").write_text("secret")
    (folder := tmp_path / "data").mkdir()
    (folder / "plain").write_text("plain")
    (folder / "link").symlink_to(tmp_path / "secret")
    with pytest.raises(OSError, match="link"):
        files.upload(folder)
    (folder / "link").unlink()
    os.mkfifo(folder / "pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        files.upload(folder)
    assert files.list() == []


def test_upload_and_download_put_a_file_into_a_folder(files, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("a")
    files.upload(tmp_path / "a.txt", "in/")
    assert files.download("in/a.txt", f"{tmp_path}/new/") == tmp_path / "new/a.txt"
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    files.download("in/a.txt")
    assert (tmp_path / "here/a.txt").read_text() == (tmp_path / "new/a.txt").read_text() == "a"
    with pytest.raises(ValueError, match="destination"):
        files.download(".")


def test_folder_that_poses_as_a_file_cannot_choose_names_in_the_destination(
    files, tmp_path, monkeypatch
):
    (tmp_path / "notes").write_text("mine")
    files.write("report.csv/notes", "theirs")
    assert files.download("report.csv", tmp_path) == tmp_path / "report.csv"
    monkeypatch.chdir(tmp_path)
    assert files.download("report.csv") == Path("report.csv")
    assert (tmp_path / "notes").read_text() == "mine"
    assert os.listdir(tmp_path / "report.csv") == ["notes"]


def test_upload_from_a_slow_disk_does_not_cost_the_sandbox(files, tmp_path, monkeypatch):
    read = []

    async def an_hour_a_chunk(path):
        for _ in range(12):
            read.append(3600)
            yield bytes(2**19)

    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(read))
    monkeypatch.setattr("kernelpool.kernel.transfer.time", clock)
    monkeypatch.setattr("kernelpool.session.workspace.upload_download.chunks_at", an_hour_a_chunk)
    (tmp_path / "slow").write_bytes(bytes(2**19))
    files.upload(tmp_path / "slow")
    assert files.list() == [FileInfo("slow", 6 * 2**20)]


def test_download_makes_nothing_executable_and_follows_no_link_on_the_host(
    shared_session, files, tmp_path
):
    evaluate(shared_session, "open('tool', 'w').write('new'); os.chmod('tool', 0o6777)")
    (outside := tmp_path / "outside").mkdir()
    (outside / "victim").write_text("old")
    (into := tmp_path / "into").mkdir()
    (into / "tool").symlink_to(outside / "victim")
    (into / "door").symlink_to(outside)
    files.download(".", into)
    assert (into / "tool").stat().st_mode & 0o7111 == 0
    files.write("door/victim", "new")
    with pytest.raises(PermissionError):
        files.download(".", into)
    assert [path.read_text() for path in outside.iterdir()] == ["old"]


def test_write_that_does_not_fit_leaves_the_old_file_and_no_part(shared_session, files):
    files.write("f", "old")
    evaluate(shared_session, "os.posix_fallocate(os.open('pad', 0o101), 0, 126 * 2**20)")
    with pytest.raises(OSError, match=r"limits\.workspace") as caught:
        files.write("f", bytes(5 * 2**20))
    assert caught.value.errno == errno.ENOSPC
    assert files.read("f") == b"old"
    assert evaluate(shared_session, "os.truncate('pad', 0); sorted(os.listdir())") == ["f", "pad"]


def test_large_file_streams_both_ways_in_little_host_memory(files, tmp_path):
    (tmp_path / "up").write_bytes(os.urandom(2**20) * 60)
    tracemalloc.start()
    try:
        files.upload(tmp_path / "up")
        files.download("up", tmp_path / "down")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * 2**20
    assert (tmp_path / "down").read_bytes() == (tmp_path / "up").read_bytes()


def test_transfers_run_side_by_side_and_during_a_cell(shared_session, files):
    def round_trip(n):
        files.write(str(n), bytes([n]) * 1_500_000)
        return files.read(str(n)) == bytes([n]) * 1_500_000

    cell = running(shared_session, GATED)
    assert all(trip.result() for trip in [in_thread(round_trip, n) for n in range(6)])
    files.write("go", "")
    assert cell.result().files == []
