"""These run inside the machine that `run` boots. No file here is named test_*, so CI finds none."""

import socket
from pathlib import Path

import pytest

from kernelpool import Limits


def pytest_runtest_logreport(report):
    """A run takes long, so a failure is shown at once."""
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)


@pytest.fixture(scope="session", autouse=True)
def _in_the_machine():
    # They use up the host's memory, add swap to it and unload its AppArmor profile.
    if socket.gethostname() != "kernelpool-vm":
        pytest.fail("Run these with tests/slow/qemu/run, never on a real host.", pytrace=False)


@pytest.fixture(scope="session")
def pool_options():
    """Emulation is some twenty times slower, so no sandbox is started ahead and time is ample."""
    limits = Limits(memory="256m")
    return {"warm": 0, "preload": (), "limits": limits, "timeout": 300, "lease_timeout": 600}


@pytest.fixture
def gvisor():
    if "Nehalem" in Path("/proc/cpuinfo").read_text():  # the processor that `run` emulates
        pytest.skip("gVisor needs KVM: emulated, it outlasts the minute that a start may take")
