"""What a conversation costs the whole machine, and so how many it serves."""

from __future__ import annotations

import asyncio
import os
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

from kernelpool import AsyncPool, Limits
from kernelpool.backends import create_backend
from kernelpool.spec import Spec

from .cells import small
from .contenders import NO_SNAPSHOT, WITHOUT_SNAPSHOT, has_runc
from .timing import Row, machine_cpu_seconds

_WARM = 2
_SETTLE_SECONDS = 0.3  # Linux frees a container's namespaces after it is gone


class Burst(NamedTuple):
    last_first_result: float  # in seconds
    rate: float  # conversations a second
    cpu: float  # ms a conversation


async def _at_rest(pool: AsyncPool) -> None:
    await pool.wait()
    await pool._core._tasks.wait()  # sandboxes are destroyed in the background
    await asyncio.sleep(_SETTLE_SECONDS)


async def _burst(pool: AsyncPool, count: int) -> Burst:
    """CPU time is counted from rest to rest, so each conversation pays for one whole sandbox."""

    async def converse() -> float:
        async with pool.lease() as session:
            results = [await session.run(small(0))]
            first = time.perf_counter()
            results += [await session.run(small(number)) for number in range(1, 5)]
        assert all(result.ok for result in results), results
        return first

    await _at_rest(pool)
    busy, started = machine_cpu_seconds(), time.perf_counter()
    last = max(await asyncio.gather(*(converse() for _ in range(count))))
    rate = (count - _WARM) / (time.perf_counter() - started)  # the warm ones had a head start
    await _at_rest(pool)
    return Burst(last - started, rate, (machine_cpu_seconds() - busy) / count * 1000)


async def _empty_container(name: str, count: int) -> float:
    """CPU ms for the life of a container that runs `cat`, with a sandbox's image and isolation.

    It is started as a sandbox is. The `docker` command would add the cost of its own start.
    """
    backend, numbers = create_backend(name), iter(range(count))

    async def work() -> None:
        for _ in numbers:
            sandbox = await backend.start(full_share=True)
            sandbox.write(b"x")
            assert await sandbox.read() == b"x"
            await sandbox.destroy()

    try:
        await backend.open(Spec(("cat",), Limits()))
        await (await backend.start()).destroy()  # the first pays for what the backend sets up
        await asyncio.sleep(_SETTLE_SECONDS)
        busy = machine_cpu_seconds()
        await asyncio.gather(*(work() for _ in range(3)))
        await asyncio.sleep(_SETTLE_SECONDS)
        return (machine_cpu_seconds() - busy) / count * 1000
    finally:
        await backend.close()


async def _compare(backend: str, count: int) -> tuple[Burst, Burst, float]:
    """The quick contenders run before and after the slow one, which cancels a drift."""
    options = {"backend": backend, "warm": _WARM, "max_sessions": count}
    async with AsyncPool(**options) as pool:
        ours, empty = [await _burst(pool, count)], [await _empty_container(backend, count // 2)]
        async with AsyncPool(**options, **WITHOUT_SNAPSHOT) as plain:
            theirs = await _burst(plain, count)
        empty.append(await _empty_container(backend, count // 2))
        ours.append(await _burst(pool, count))
    return Burst(*map(statistics.mean, zip(*ours, strict=True))), theirs, statistics.mean(empty)


def throughput(scale: float) -> Iterator[Row]:
    count = max(int(40 * scale), 2 * _WARM)
    engines = [("Docker", "docker", 6, 2), *[("runc", "oci", 8, None)] * has_runc()]
    for name, backend, speedup, most_cpu in engines:
        ours, theirs, empty = asyncio.run(_compare(backend, count))
        cpu = f"CPU a conversation, {name}"
        yield Row(cpu, ours.cpu, "ms", "an empty container", empty, most_cpu)
        yield Row(f"{cpu}, {NO_SNAPSHOT}", theirs.cpu, "ms", "an empty container", empty)
        busy = ours.rate * ours.cpu / 10 / (os.cpu_count() or 1)
        rate = f"conversations a second, {name} (machine {busy:.0f}% busy)"
        yield Row(rate, ours.rate, "", NO_SNAPSHOT, theirs.rate, at_least=speedup)
        last = f"the last of a burst of {count} to its first result, {name}"
        yield Row(last, ours.last_first_result, "s", NO_SNAPSHOT, theirs.last_first_result, 1 / 6)
