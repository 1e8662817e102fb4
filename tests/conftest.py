import os
import re
import signal
import sys

import pytest

from kernelpool import Limits, Pool
from support import s3, stores
from support.registry import serve

# No test may ask a public registry. Only Linux can supply the host base; elsewhere `make test` has
# built the image on the default one.
os.environ["KERNELPOOL_BASE"] = "host" if sys.platform == "linux" else ""

# A shell starts a background job with SIGINT ignored, and the programs under test would inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A worker takes a whole file, or a whole target of the contract, so each is set up once."""
    from xdist.scheduler import LoadScopeScheduling

    class Scheduling(LoadScopeScheduling):
        def _split_scope(self, nodeid):
            target = re.match(r"tests/contract/.*?\[(\w+)", nodeid)
            return target[1] if target else nodeid.partition("::")[0]

    # It would leave the files of a single test to the end, and those are the longest.
    config.option.loadscopereorder = False
    return Scheduling(config, log)


@pytest.fixture(scope="session")
def pool_options():
    """The cheapest real pool: a start with the default preload costs three times as much."""
    return {"warm": 1, "preload": (), "limits": Limits(memory="512m"), "timeout": 60}


@pytest.fixture
def make_pool(pool_options):
    """Opens pools with settings of their own, and closes them after the test."""
    pools = []

    def make(**options):
        pools.append(Pool(**pool_options | options))
        return pools[-1]

    yield make
    for pool in pools:
        pool.close()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with s3.Minio(tmp_path_factory.mktemp("minio")) as server:
        yield server


@pytest.fixture
def bucket(minio, monkeypatch):
    """The URL of an empty store in S3, with the environment that leads there."""
    s3.use(monkeypatch, minio.address)
    return s3.new_store()


@pytest.fixture(params=["folder", "bucket"])
def store(request, tmp_path):
    """An empty store of each kind. Its `location` is for Pool(store=)."""
    if request.param == "folder":
        return stores.FolderFiles(tmp_path / "store")
    return stores.BucketObjects(*map(request.getfixturevalue, ("minio", "bucket")))


@pytest.fixture
def registry(tmp_path_factory):
    """The host and port of an empty image registry."""
    with serve(tmp_path_factory.mktemp("registry")) as address:
        yield address


@pytest.fixture(scope="session")
def pool(pool_options):
    with Pool(**pool_options) as pool:
        yield pool


@pytest.fixture
def session(pool):
    with pool.lease() as session:
        yield session


@pytest.fixture(scope="module")
def shared_session(pool):
    """For tests that neither need a fresh sandbox nor harm one."""
    with pool.lease() as session:
        yield session


@pytest.fixture
def point_at(monkeypatch):
    """Points E2B's SDK at a server by its environment variables alone."""
    import e2b

    from support.server import TOKEN

    def point(server):
        for name in [name for name in os.environ if name.startswith("E2B_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("NO_PROXY", "*")
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("E2B_API_URL", server.url)
        monkeypatch.setenv("E2B_SANDBOX_URL", server.url)
        monkeypatch.setenv("E2B_API_KEY", TOKEN)
        config = e2b.ConnectionConfig()
        assert config.api_url == config.get_sandbox_url("id", "domain", 49999) == server.url

    return point
