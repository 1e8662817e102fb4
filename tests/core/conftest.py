import pytest

from kernelpool import AsyncPool
from support.containers import watching


@pytest.fixture
def containers(pool):
    """Lists the containers of the pools that this test makes. The shared pool is made before."""
    with watching() as listing:
        yield listing


@pytest.fixture
async def make_async_pool(pool_options):
    pools = []

    def make(**options):
        pools.append(AsyncPool(**pool_options | options))
        return pools[-1]

    yield make
    for pool in pools:
        await pool.close()
