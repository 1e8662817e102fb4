"""Two replicas on a bucket. The client's can start no session, so it passes every call on."""

import contextlib
import tempfile

import pytest

from kernelpool import connect, connect_async
from support import s3
from support.server import TOKEN, Server, until_met

_urls = []


@contextlib.contextmanager
def prepare():
    with (
        tempfile.TemporaryDirectory() as folder,
        s3.Minio(folder) as minio,
        pytest.MonkeyPatch.context() as patch,
    ):
        s3.use(patch, minio.address)
        yield


@contextlib.contextmanager
def open_pool(options):
    options |= {"store": s3.new_store(), "replica": True}
    with (
        Server(**options) as owner,
        Server(**options | {"warm": 0}) as front,
        connect(front.url, token=TOKEN) as pool,
    ):
        until_met(owner, front)
        front.service.draining = True
        _urls.append(front.url)
        yield pool
        _urls.pop()
        assert front.stats().leases == 0


def open_async_pool(options):
    return connect_async(_urls[-1], token=TOKEN)
