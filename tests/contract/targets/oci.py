"""A pool in this process, on runc with no daemon."""

from contextlib import nullcontext

from kernelpool import AsyncPool, Pool
from support.needs import need_root


def prepare():
    need_root()
    return nullcontext()


def open_pool(options):
    return Pool(backend="oci", **options)


def open_async_pool(options):
    return AsyncPool(backend="oci", **options)
