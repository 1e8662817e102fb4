"""Podman as it is installed: found at its own socket, by root and by a user with no rights."""

import os
import subprocess

import pytest

from kernelpool import Limits
from kernelpool.verify import verify
from support.cells import evaluate
from support.copies import IS_COPY
from support.daemons import wait_until

ROOT = os.getuid() == 0


def podman(*arguments):
    return subprocess.check_output(["podman", *arguments], text=True).split()


def test_copy_of_the_snapshot_has_its_mount_its_disk_and_its_signals(make_pool, tmp_path, caplog):
    (tmp_path / "a.csv").write_text("a")
    tmp_path.chmod(0o777)
    limits = Limits(memory="256m", disk="32m")
    pool = make_pool(
        snapshot=True, limits=limits, mounts={tmp_path: "/data"}, on_timeout="interrupt"
    )
    with pool.lease() as session:
        assert evaluate(session, IS_COPY)
        label = evaluate(session, "open('/proc/self/attr/current').read()")
        assert ("kernelpool" in label) == ROOT
        assert evaluate(session, "open('/data/a.csv').read()") == "a"
        assert "Read-only" in session.run("open('/data/new', 'w')").error.value
        result = session.run("import time; time.sleep(600)", timeout=1)
        assert (result.status, result.state) == ("timeout", "kept")
        assert podman("volume", "ls", "--quiet")
    pool.close()
    wait_until(lambda: not podman("volume", "ls", "--quiet"), "the volume to go")
    assert not podman("ps", "--all", "--quiet")
    assert "denies signals" not in caplog.text


def test_every_restriction_holds(pool_options):
    limits = Limits(memory="256m", cpus=0.5, pids=32, open_files=64)
    report = verify(pool_options | {"limits": limits})
    assert report.ok, report
    assert report.host["engine"].startswith("Podman 5.")
    assert (report.host["cgroup"], report.host["runtime"]) == ("v2", "crun")
    assert report.host["user namespace"] == ("none" if ROOT else "rootless")
    assert report.host["apparmor"] == ("kernelpool" if ROOT else "none")


@pytest.mark.skipif(not ROOT, reason="Podman applies no profile for a user")
def test_default_profile_that_denies_signals_is_warned_of(make_pool, caplog):
    subprocess.run(["apparmor_parser", "--remove", "/etc/apparmor.d/kernelpool"], check=True)
    try:
        make_pool(snapshot=False)
    finally:
        subprocess.run(["apparmor_parser", "--replace", "/etc/apparmor.d/kernelpool"], check=True)
    assert "denies signals" in caplog.text
