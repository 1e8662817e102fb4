"""A pool in this process, on the machine's Docker daemon."""

from kernelpool import AsyncPool, Pool


def open_pool(options):
    return Pool(backend="docker", **options)


def open_async_pool(options):
    return AsyncPool(backend="docker", **options)
