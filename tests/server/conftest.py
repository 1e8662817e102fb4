import contextlib

import pytest

from support.server import Server


@pytest.fixture(scope="module")
def server(pool_options):
    with Server(**pool_options) as server:
        yield server


@pytest.fixture
def make_server(pool_options):
    """Starts services with settings of their own, and stops them after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Server(**pool_options | options))
