"""A pool in this process, on runc with no daemon."""

from kernelpool import AsyncPool, Pool


def open_pool(options):
    return Pool(backend="oci", **options)


def open_async_pool(options):
    return AsyncPool(backend="oci", **options)
