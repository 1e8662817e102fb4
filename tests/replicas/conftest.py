import contextlib
import sys

import pytest

from support.balancer import balancer
from support.server import Server, until_met

# E2B's SDK needs Python 3.11.
collect_ignore = ["test_e2b.py", "test_killed.py"] if sys.version_info < (3, 11) else []


@pytest.fixture
def make_replica(pool_options, bucket):
    """Starts a replica on the test's bucket, in this process. It is stopped after the test."""
    options = pool_options | {"warm": 0, "store": bucket, "checkpoints": True, "replica": True}
    with contextlib.ExitStack() as stack:
        yield lambda **own: stack.enter_context(Server(**options | own))


@pytest.fixture
def make_fleet(make_replica, tmp_path, monkeypatch, caplog):
    """Replicas behind a balancer. `stop_owner()` does what SIGTERM does to one with a session."""
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("no_proxy", "*")

    def make(size=3, **options):
        replicas = [make_replica(**options) for _ in range(size)]
        until_met(*replicas)
        fleet = stack.enter_context(balancer(tmp_path, replicas))

        def stop_owner():
            replicas.remove(owner := next(each for each in replicas if each.stats().leased))
            owner.drain()
            owner.close()

        fleet.replicas, fleet.stop_owner = replicas, stop_owner
        fleet.leased = lambda: sum(each.stats().leased for each in replicas)
        return fleet

    with contextlib.ExitStack() as stack:
        yield make
    errors = [each for each in caplog.get_records("call") if each.levelname == "ERROR"]
    assert not [each for each in errors if each.name.startswith(("kernelpool", "uvicorn"))]
