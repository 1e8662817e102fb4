import pytest

from kernelpool import Limits
from kernelpool.verify import verify

from .weakening import change_containers


@pytest.fixture
def check(pool_options):
    """Verifies with the tight settings that people copy, which are also the quickest."""
    tight = {"limits": Limits(memory="256m", pids=32, open_files=64)}
    return lambda **options: verify(pool_options | tight | options)


@pytest.fixture
def weaken(monkeypatch):
    return lambda change: change_containers(monkeypatch, change)
