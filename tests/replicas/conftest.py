import contextlib

import pytest

from support.server import Server


@pytest.fixture
def make_replica(pool_options, bucket):
    """Starts a replica on the test's bucket, in this process. It is stopped after the test."""
    options = pool_options | {"warm": 0, "store": bucket, "checkpoints": True, "replica": True}
    with contextlib.ExitStack() as stack:
        yield lambda **own: stack.enter_context(Server(**options | own))
