import pytest

from kernelpool import Limits


@pytest.fixture(scope="session")
def disk_options(pool_options):
    return pool_options | {"limits": Limits(memory="512m", disk="3g"), "warm": 0, "timeout": 300}
