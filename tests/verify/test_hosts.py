"""The report is true under the other layers, and for limits too large to reach."""

import pytest

from kernelpool import Limits
from support.daemons import Daemon


def states(report):
    return {finding.wall: finding for finding in report.walls if finding.state != "holds"}


def test_under_userns_remap_every_restriction_holds(check, monkeypatch):
    with Daemon(userns_remap=True) as daemon:
        daemon.load_default_image()
        daemon.use(monkeypatch)
        report = check()
    assert states(report) == {}
    assert (report.host["user namespace"], report.host["gvisor"]) == ("userns-remap", "no")
    assert not any("userns-remap" in line for line in report.advice)


@pytest.fixture
def gvisor(monkeypatch):
    with Daemon(gvisor=True) as daemon:
        daemon.load_default_image()
        daemon.use(monkeypatch)
        yield


def test_under_gvisor_restrictions_hold_and_open_ones_are_found(check, weaken, gvisor):
    report = check(runtime="runsc")
    # gVisor hides the cgroup, so on a busy host nothing tells the limit from the other work.
    assert {restriction: f.state for restriction, f in states(report).items()} in (
        {},
        {"cpu": "unproven"},
    )
    assert (report.host["gvisor"], report.advice) == ("yes", [])

    def change(_, host):
        host.update(Memory=2**30, MemorySwap=2**30, ReadonlyRootfs=False, CapAdd=["CHOWN"])
        host["Ulimits"] = []
        host["Tmpfs"]["/tmp"] = "exec,uid=10001,mode=700"

    weaken(change)
    opened = {"read-only root", "read-only home", "noexec /tmp", "capabilities"}
    opened |= {"open files", "disk", "processes", "memory"}
    assert set(check(runtime="runsc").named("open")) == opened


def test_limits_too_large_to_reach_safely_are_read_instead(check, weaken):
    weaken(lambda _, host: host.update(PidsLimit=200_000))
    report = check(limits=Limits(memory="16t", pids=100_000, cpus=4096))
    evidence = {finding.wall: finding.evidence for finding in report.walls}
    assert list(states(report)) == ["processes"]
    assert "has no such limit, or a higher one" in evidence["processes"]
    assert "the host cannot spare" in evidence["memory"]
    assert "/workspace (read, not tried)" in evidence["disk"]
