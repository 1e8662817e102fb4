"""An upload to a workspace on disk goes straight from the request into the sandbox."""

import errno
import tempfile

import pytest

from kernelpool import FileInfo, Limits, connect
from support.disks import Disk
from support.server import TOKEN, Server

URL = "/v1/sessions/a/files/f"
MEGABYTE = bytes(2**20)


@pytest.fixture(scope="module")
def server(disk_options):
    with Server(**disk_options | {"limits": Limits(memory="256m", disk="100m")}) as server:
        yield server


@pytest.fixture
def session(server):
    with connect(server.url, token=TOKEN) as remote:
        session = remote.lease("a")
        session.files.write("f", "old")
        yield session


def test_upload_and_download_need_no_room_in_the_temporary_folder(session, tmp_path, monkeypatch):
    with Disk(tmp_path / "tmp", "10m") as small:
        monkeypatch.setattr(tempfile, "tempdir", str(small.path))
        session.files.write("f", MEGABYTE * 30 + b"end")
        assert session.files.read("f") == MEGABYTE * 30 + b"end"


def test_upload_that_does_not_fit_says_so_and_leaves_the_old_file(session):
    session.files.write("pad", MEGABYTE * 70)
    with pytest.raises(OSError) as caught:
        session.files.write("f", MEGABYTE * 90)
    assert caught.value.errno == errno.ENOSPC
    session.files.remove("pad")
    assert session.files.read("f") == b"old"


def test_upload_that_outlasts_its_sandbox_is_refused_and_leaves_no_part(server, session):
    def body():
        yield from [MEGABYTE] * 40
        assert session.run("import os; os._exit(1)").workspace == "kept"
        yield from [MEGABYTE] * 10

    reply = server.http.put(URL, content=body())
    assert (reply.status_code, "Send the file again" in reply.text) == (409, True)
    assert session.files.list() == [FileInfo("f", 3)]
    assert session.run("import glob; glob.glob('.*partial*')").value == "[]"
