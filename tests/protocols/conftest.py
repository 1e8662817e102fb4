import logging
import sys

import pytest

from kernelpool import Limits
from support.server import OTHER_TOKEN, TOKEN, Server
from support.waiting import eventually

# E2B's SDK and Inspect need Python 3.11.
collect_ignore_glob = ["test_e2b*.py", "test_inspect.py"] if sys.version_info < (3, 11) else []


@pytest.fixture(scope="module")
def running_server(pool_options):
    limits = Limits(memory="512m", workspace="16m")
    with Server(**pool_options | {"limits": limits, "max_sessions": 4}) as server:
        yield server


@pytest.fixture
def server(running_server, caplog, monkeypatch):
    """Each test must leave no lease, no bug in the log, and no token in it."""
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("no_proxy", "*")
    caplog.set_level(logging.DEBUG, "kernelpool")
    yield running_server
    try:
        eventually(lambda: running_server.stats().leased == 0, 20)
    finally:
        for session in running_server.call(running_server.service.pool.sessions):
            running_server.call(session.close)
    ours = [r for r in caplog.get_records("call") if r.name.startswith(("kernelpool", "uvicorn"))]
    assert not [record for record in ours if record.levelno >= logging.ERROR]
    assert not [r for r in ours if TOKEN in repr(vars(r)) or OTHER_TOKEN in repr(vars(r))]


@pytest.fixture
def small_server(pool_options, monkeypatch):
    """One slot, no queue, and a short deadline."""
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("no_proxy", "*")
    tight = {"timeout": 3, "max_sessions": 1, "max_waiting": 0}
    with Server(**pool_options | tight | {"limits": Limits(memory="256m")}) as server:
        yield server


@pytest.fixture
def pointed(server, point_at):
    point_at(server)


@pytest.fixture
def sandbox(pointed):
    from e2b_code_interpreter import Sandbox

    with Sandbox.create() as sandbox:
        yield sandbox
