"""What only this machine has: AppArmor, swap, and limits that systemd applies."""

import subprocess

import pytest
from verify.weakening import change_containers

from kernelpool import Limits
from kernelpool.verify import verify

PROFILE = "/etc/apparmor.d/kernelpool"
LABEL = "open('/proc/self/attr/current').read().strip()"


def shell(command):
    return subprocess.check_output(command, shell=True, text=True)


def test_everyday_work_meets_no_denial_under_the_profile(make_pool):
    shell("dmesg --clear")
    work = f"""
import multiprocessing, os, shutil, socket, sqlite3, subprocess, tempfile, threading
import matplotlib.pyplot as plt, pandas, psutil
pandas.DataFrame({{'a': [1, 2]}}).to_parquet('a.parquet')
with multiprocessing.get_context('fork').Pool(2) as workers:
    workers.map(abs, [-1, -2])
with multiprocessing.Manager() as manager:
    manager.list([1])
sqlite3.connect('a.db').execute('pragma journal_mode=wal')
tempfile.TemporaryFile().write(b'x')
os.link('a.db', 'b.db')
subprocess.check_call([shutil.copy(shutil.which('cat'), '.'), '/dev/null'])
with socket.create_server(('127.0.0.1', 0)) as server:
    socket.create_connection(server.getsockname()).close()
psutil.Process().memory_info()
!echo shell >/dev/stdout
plt.plot([1, 2])
{LABEL}
"""
    result = make_pool(limits=Limits(memory="512m")).run(work)
    assert result.value == "'kernelpool (enforce)'", result.to_text()
    assert (result.stdout.strip(), len(result.images)) == ("shell", 1)
    assert "DENIED" not in shell("dmesg")


def test_packages_can_be_written_and_run_under_the_profile(make_pool):
    shell("dmesg --clear")
    code = f"""
import shutil, subprocess
subprocess.check_call([shutil.copy(shutil.which('cat'), '/packages'), '/dev/null'])
{LABEL}
"""
    result = make_pool(allow_hosts=["unused.test"], snapshot=False).run(code)
    assert result.value == "'kernelpool (enforce)'", result.to_text()
    assert "DENIED" not in shell("dmesg")


def test_profile_holds_where_the_mounts_do_not(make_pool, monkeypatch):
    def change(_, host):
        host["Tmpfs"]["/tmp"] = host["Tmpfs"]["/tmp"].replace("noexec", "exec")
        host["Tmpfs"]["/mnt"] = "uid=10001,mode=700"

    change_containers(monkeypatch, change)
    with make_pool().lease() as session:
        run = "import os, shutil; os.posix_spawn(shutil.copy('/bin/sh', '/tmp'), ['sh'], {})"
        for code in (run, "open('/mnt/new', 'w')"):
            assert session.run(code).error.name == "PermissionError"


def test_without_the_profile_dockers_own_applies_until_the_boot_service_loads_ours(make_pool):
    shell(f"apparmor_parser --remove {PROFILE}")
    try:
        pool = make_pool()
        assert "is not loaded" in pool._core.engine.facts["apparmor"]
        assert pool.run(LABEL).value == "'docker-default (enforce)'"
    finally:
        shell("systemctl restart apparmor")
    assert "kernelpool (enforce)" in shell("cat /sys/kernel/security/apparmor/profiles")


@pytest.fixture
def swap():
    shell("fallocate -l 512M /swap && chmod 600 /swap && mkswap /swap && swapon /swap")
    yield
    shell("swapoff /swap && rm /swap")


def test_verify_finds_open_swap_and_cpu(pool_options, monkeypatch, swap):
    change_containers(monkeypatch, lambda _, host: host.update(MemorySwap=-1, NanoCpus=0))
    report = verify(pool_options | {"limits": Limits(memory="256m", cpus=0.5, pids=32)})
    # Whether swap also lets a cell pass the memory limit is a race with the supervisor.
    assert set(report.named("open")) - {"memory"} == {"swap", "cpu"}, report
    assert not report.named("unproven"), report
    assert (report.host["cgroup"], report.host["apparmor"]) == ("v2", "kernelpool (enforce)")


def test_host_with_swap_still_ends_a_cell_at_the_limit(pool, swap):
    assert pool.run("x = b'x' * 300 * 2**20").status == "oom"
