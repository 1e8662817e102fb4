"""Each restriction is disabled in turn, on real containers, and its check alone must fail.

Swap needs a host that has some, so tests/slow/qemu/cgroup2 opens that one.
"""

import os

import pytest

from kernelpool.pool.warm_pool import WarmPool
from kernelpool.session.execution.cell import Cell
from kernelpool.verify import resources


def tmpfs(path, old, new):
    return lambda _, host: host["Tmpfs"].update({path: host["Tmpfs"][path].replace(old, new, 1)})


def network(mode):
    def change(config, host):
        config["NetworkDisabled"], host["NetworkMode"] = False, mode

    return change


def root_group(config, _):
    config["User"] = "10001:0"


def writable_root(_, host):
    host["ReadonlyRootfs"] = False
    host["Tmpfs"]["/home/sandbox"] = "ro"


def no_seccomp(_, host):
    kept = [option for option in host["SecurityOpt"] if not option.startswith("seccomp=")]
    host["SecurityOpt"] = [*kept, "seccomp=unconfined"]


def raisable_file_limit(_, host):
    next(limit for limit in host["Ulimits"] if limit["Name"] == "nofile")["Hard"] = 1024


def host_environment(config, _):
    config["Env"] = [f"{name}={value}" for name, value in os.environ.items() if "CANARY" in name]


# For each restriction: how it is disabled, and what its check must then say.
WEAKENINGS = {
    "network": (network("bridge"), "eth0"),
    "read-only root": (writable_root, "only its permissions"),
    "read-only home": (
        lambda _, host: host["Tmpfs"].update({"/home/sandbox": "uid=10001,mode=700"}),
        "can write to /home/sandbox",
    ),
    "noexec /tmp": (tmpfs("/tmp", "noexec", "exec"), "in /tmp, running a file: done"),
    "uid": (root_group, "root's group"),
    "setuid": (lambda _, host: host["SecurityOpt"].remove("no-new-privileges"), "no_new_privs"),
    "capabilities": (lambda _, host: host.update(CapAdd=["CHOWN"]), "0x1"),
    # All six, although the sandbox has no capability: the check is not fooled by that refusal.
    "seccomp": (no_seccomp, "mount, ptrace, keyctl, bpf, perf_event_open, unshare"),
    "host variables": (host_environment, "CANARY_"),
    "open files": (raisable_file_limit, "held 65 files"),
    "disk": (tmpfs("/tmp", f"size={2**25}", "size=34m"), "/tmp has room for 33 MiB"),
    "processes": (lambda _, host: host.update(PidsLimit=64), "started 32 more"),
    "cpu": (lambda _, host: host.update(NanoCpus=0), "limit"),
    "leases": (lambda _, host: host.update(IpcMode="host"), "shared memory"),
    "memory": (lambda _, host: host.update(Memory=2**29, MemorySwap=2**29), "held 272 MiB"),
}


def failures(report):
    return {f.wall: (f.state, f.evidence) for f in report.walls if f.state != "holds"}


def assert_only_open(report, restriction, words):
    failed = failures(report)
    assert list(failed) == [restriction], failed
    assert failed[restriction][0] == "open"
    assert words in failed[restriction][1]
    assert not report.ok


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(resources, "SPIN_SECONDS", 0.5)
    monkeypatch.setattr(resources, "DEADLINE_SECONDS", 0.1)


@pytest.mark.parametrize("restriction", WEAKENINGS)
def test_missing_restriction_fails_its_own_check_and_no_other(check, weaken, restriction):
    change, words = WEAKENINGS[restriction]
    weaken(change)
    assert_only_open(check(), restriction, words)


def test_deadline_that_is_not_enforced_is_open(check, monkeypatch):
    monkeypatch.setattr(Cell, "halt", lambda *_: None)
    monkeypatch.setattr(resources, "STUBBORN_SECONDS", 0.5)
    assert_only_open(check(), "deadline", "ran for")


def test_sandbox_that_serves_a_second_lease_is_found_out(check, monkeypatch):
    retire = WarmPool.retire

    def reuse(warm, kernel, reason):
        if reason == "closed" and kernel.alive:
            warm.ready.appendleft(kernel)
        else:
            retire(warm, kernel, reason)

    monkeypatch.setattr(WarmPool, "retire", reuse)
    left = "a variable, a file in /workspace, a file in /tmp, a file in /dev/shm, shared memory"
    assert_only_open(check(), "leases", f"an earlier one had left: {left}, a socket, a process")


def test_host_network_root_a_writable_mount_and_a_leaked_secret_are_all_found(
    check, weaken, monkeypatch, tmp_path
):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("SERVICE_TOKEN", "hunter2")

    def change(config, host):
        network("host")(config, host)
        config.update(Env=["SERVICE_TOKEN=hunter2"], User="0:0")
        host["Tmpfs"] = {path: text.replace("10001", "0") for path, text in host["Tmpfs"].items()}
        host["Mounts"][0]["ReadOnly"] = False

    weaken(change)
    report = check(mounts={tmp_path: "/data"})
    assert failures(report) == {
        "network": ("open", "a cell connected to a listener on this host's loopback"),
        "read-only root": ("open", "a cell can write to /data, /dev"),
        "uid": ("open", "cells run as root"),
        "host variables": ("open", "a cell can read this process's SERVICE_TOKEN"),
        "leases": ("open", "a lease saw what another had left: a socket"),
    }
    assert "hunter2" not in str(report.to_dict())
    assert not list(tmp_path.iterdir())
