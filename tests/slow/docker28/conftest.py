"""These run against the daemon that `run` starts. No file is named test_*, so CI finds none."""

import os

import pytest
from image.conftest import client, run_in  # noqa: F401

from kernelpool.backends.docker import connect


def pytest_sessionstart():
    """Every test of the run gets the default base, which this daemon pulls from its own mirror."""
    with connect() as engine:
        if engine.info()["RegistryConfig"]["Mirrors"] != ["http://127.0.0.1:5000/"]:
            raise pytest.UsageError("Run these with tests/slow/docker28/run.")
    del os.environ["KERNELPOOL_BASE"]
