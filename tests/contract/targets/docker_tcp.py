"""A pool in this process, on a Docker daemon of its own, over TCP and TLS on loopback."""

import contextlib

import pytest

from kernelpool import AsyncPool, Pool
from support.daemons import Daemon


@contextlib.contextmanager
def prepare():
    with Daemon(tls=True) as daemon, pytest.MonkeyPatch.context() as patch:
        daemon.load_default_image()
        daemon.use(patch)
        yield
        assert daemon.containers() == []
        assert not daemon.client.volumes()["Volumes"]


def open_pool(options):
    return Pool(backend="docker", **options)


def open_async_pool(options):
    return AsyncPool(backend="docker", **options)
