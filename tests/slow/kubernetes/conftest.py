"""These run inside the cluster that `run` sets up. No file is named test_*, so CI finds none."""

import pytest
from contract.targets import kubernetes

from kernelpool import Limits


@pytest.fixture(scope="session", autouse=True)
def _in_the_cluster():
    with kubernetes.prepare():
        yield


@pytest.fixture(scope="module")
def pool_options():
    cheap = {"warm": 0, "preload": (), "limits": Limits(memory="256m"), "timeout": 200}
    return cheap | kubernetes.OPTIONS


@pytest.fixture(scope="module")
def pool(pool_options):
    with kubernetes.open_pool(pool_options) as pool:
        yield pool
