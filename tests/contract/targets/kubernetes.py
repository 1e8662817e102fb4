"""A pool in this process, on the cluster of `make test-kubernetes`."""

import contextlib
import os

import pytest

from kernelpool import AsyncPool, Pool

DEFAULT = False
FAILS = {
    "test_nothing_runs_from_tmp": "a pod's /tmp cannot be mounted noexec",
    "test_files_larger_than_memory_survive_an_oom_and_end_with_a_reset": "an emptyDir is copied",
}

OPTIONS = {
    "backend": "kubernetes",
    "namespace": "kernelpool-sandboxes",
    "image": "127.0.0.1:5000/sandbox:test",
    "waive": ["noexec"],
    "lease_timeout": 240,
}


@contextlib.contextmanager
def prepare():
    if os.uname().nodename != "node" or "CLUSTER" not in os.environ:
        pytest.fail("Run these with `make test-kubernetes`, never on your own cluster.", False)
    yield


def open_pool(options):
    return Pool(**OPTIONS | options)


def open_async_pool(options):
    return AsyncPool(**OPTIONS | options)
