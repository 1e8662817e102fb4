"""As `docker`, with every sandbox started in the normal way."""

from kernelpool import AsyncPool, Pool


def open_pool(options):
    return Pool(backend="docker", snapshot=False, **options)


def open_async_pool(options):
    return AsyncPool(backend="docker", snapshot=False, **options)
