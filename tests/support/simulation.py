"""Runs a test of the pool's scheduling on the fake backend, in virtual time."""

import asyncio
import functools
import gc
import inspect
from unittest import mock

from kernelpool import AsyncPool
from support.fake_backend import FakeBackend, VirtualLoop


def simulate(story, **arguments):
    """Run `story(make_pool, backend)`. Closing its pools must then leave nothing at all."""
    backend, loop, pools = FakeBackend(), VirtualLoop(), []

    def make(**options):
        pools.append(AsyncPool(**options))
        return pools[-1]

    async def main():
        outcome = await story(make, backend, **arguments)
        for pool in pools:
            await pool.close()
        assert (backend.live, backend.starting) == ([], 0)
        await asyncio.sleep(0.001)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        return outcome

    with mock.patch("kernelpool.pool.pool.create_backend", lambda _: backend):
        try:
            outcome = loop.run_until_complete(main())
        finally:
            loop.close()
    gc.collect(0)
    assert loop.errors == []
    return outcome


def simulated(story):
    @functools.wraps(story)
    def test():
        simulate(story)

    test.__signature__ = inspect.Signature()
    return test


def now():
    return asyncio.get_running_loop().time()


async def queued(call):
    task = asyncio.ensure_future(call)
    await asyncio.sleep(0.001)
    return task
