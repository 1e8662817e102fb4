"""A pool in this process, on a Podman service of its own."""

import contextlib

import pytest

from kernelpool import AsyncPool, Pool
from support.daemons import Podman


@contextlib.contextmanager
def prepare():
    with Podman() as podman, pytest.MonkeyPatch.context() as patch:
        podman.load_default_image()
        patch.setenv("CONTAINER_HOST", podman.url)
        yield
        assert podman.containers() == []
        assert not podman.client.volumes()["Volumes"]


def open_pool(options):
    return Pool(backend="podman", **options)


def open_async_pool(options):
    return AsyncPool(backend="podman", **options)
