"""What the host base takes from the host, and what it leaves."""

import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

from kernelpool.image import engine, hostbase
from support.needs import need_host_base


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """The base of a private copy of this Python, installed under a strict umask and lived in."""
    need_host_base()
    prefix = tmp_path_factory.mktemp("python")
    stdlib = Path(sysconfig.get_path("stdlib"))
    home = prefix / sys.platlibdir / stdlib.name
    ignored = shutil.ignore_patterns("site-packages", "test", "__pycache__", "config-*")
    shutil.copytree(stdlib, home, ignore=ignored)
    for library in Path(sys.base_prefix, "lib").glob("*.so*"):
        (prefix / "lib").mkdir(exist_ok=True)
        (prefix / "lib" / library.name).symlink_to(library)
    (prefix / "bin").mkdir()
    python = shutil.copy(Path(sys._base_executable).resolve(), prefix / "bin" / "python")
    for name in ("site-packages/private.py", "sitecustomize.py", "notes.txt", ".env"):
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_text("# a secret of the host\n")
    with (home / "this.py").open("a") as file:
        file.write("# the private copy\n")
    subprocess.run(["chmod", "-R", "go-rwx", prefix], check=True)

    archive = tmp_path_factory.mktemp("base") / "base.tar"
    hostbase.write(archive, str(python))
    return archive


def test_it_holds_the_standard_library_and_none_of_the_hosts_additions(archive):
    content = archive.read_bytes()
    assert b"# the private copy" in content
    assert b"a secret of the host" not in content


def test_it_holds_nothing_of_the_hosts_settings_or_homes(archive):
    with tarfile.open(archive) as tar:
        outside = {entry.name for entry in tar if entry.isfile() and entry.name[:4] != "usr/"}
        users = [line.split(b":")[0] for line in tar.extractfile("etc/passwd")]
    assert outside == {"etc/passwd", "etc/group", "etc/hosts", "etc/nsswitch.conf"}
    assert users == [b"root", b"nobody"]


def test_another_user_can_run_it_and_load_its_extensions(archive, client, run_in):
    image = engine.import_filesystem(client, archive)
    try:
        done = run_in(image, "import ctypes, sqlite3, ssl, sys, zlib; print(sys.prefix)")
    finally:
        client.remove_image(image)
    assert done.stdout == "/usr/local\n"
