"""What sandboxes cost at rest and in numbers."""

from __future__ import annotations

import asyncio
import gc
import os
import random
import time
from collections.abc import Iterator

from kernelpool import AsyncPool, Pool, Session

from . import load
from .cells import small
from .contenders import checked, kinds_of_start
from .timing import Row, median, milliseconds, status_field

_USAGE = """
import os
def read(*names):
    return open(next(p for n in names if os.path.exists(p := '/sys/fs/cgroup/' + n))).read()
stat = dict(map(str.split, read('memory.stat', 'memory/memory.stat').splitlines()))
cpu = read('cpuacct/cpuacct.usage', 'cpu.stat').split()
print(stat.get('anon') or stat['rss'], int(cpu[1]) / 1e3 if cpu[1:] else int(cpu[0]) / 1e6)
"""


def _usage(session: Session) -> tuple[float, float]:
    """Anonymous memory in MB, and CPU time in ms, from the sandbox's cgroup."""
    memory, cpu = checked(session)(_USAGE).stdout.split()
    return int(memory) / 1e6, float(cpu)


def idle(scale: float) -> Iterator[Row]:
    seconds = max(20 * scale, 2)
    with Pool(warm=0, preload=()) as lean, Pool(warm=0) as full:
        for name, pool, most in (("preload=()", lean, 50), ("default preload", full, 130)):
            session = pool.lease()
            yield Row(
                f"idle sandbox, {name}: anonymous memory", _usage(session)[0], "MB", at_most=most
            )
        before, start = _usage(session)[1], _usage(session)[1]
        time.sleep(seconds)
        spent = _usage(session)[1] - start - (start - before)  # less the cell that asks
        yield Row("idle sandbox: CPU", max(spent, 0) / seconds / 10, "% of a core")


def crowd(scale: float) -> Iterator[Row]:
    count = max(int(200 * scale), 10)
    with Pool(max_sessions=count, preload=()) as pool:  # with pandas, 200 would need over 20 GB
        sessions = [pool.lease()]
        pool.wait()

        def cells(pick: list[Session]) -> float:
            return median(
                [milliseconds(checked(random.choice(pick)), small(n)) for n in range(2000)]
            )

        alone = cells(sessions)
        gc.collect()
        before = status_field("self", "RssAnon")
        sessions += asyncio.run(_gather(pool, count - 1))
        pool.wait()
        for session in sessions:
            for number in range(7):
                checked(session)(small(number))
        one, any_one = cells(sessions[-1:]), cells(sessions)
        gc.collect()
        each = (status_field("self", "RssAnon") - before) / (count - 1) / 1e6
    among = f"small cell among {count} live sessions"
    yield Row(f"{among}, the same session", one, "ms", "one session", alone, 1.5)
    yield Row(f"{among}, a random one each time", any_one, "ms", "one session", alone, 1.5)
    yield Row("host memory a session", each, "MB", at_most=0.5)


async def _gather(pool: Pool, count: int) -> list[Session]:
    return await asyncio.gather(*(asyncio.to_thread(pool.lease) for _ in range(count)))


def _cpu_seconds() -> tuple[float, float]:
    """The whole machine's: busy, and in all."""
    with open("/proc/stat") as stat:
        ticks = [int(n) for n in stat.readline().split()[1:9]]
    rate = os.sysconf("SC_CLK_TCK")
    return (sum(ticks) - ticks[3] - ticks[4]) / rate, sum(ticks) / rate


async def _sustain(seconds: float, **options: object) -> tuple[float, float, float]:
    async with AsyncPool(**options) as pool:
        done = 0

        async def converse() -> None:
            nonlocal done
            while True:
                async with pool.lease() as session:
                    for number in range(5):
                        assert (await session.run(small(number))).ok
                done += 1

        clients = [asyncio.create_task(converse()) for _ in range(8)]
        await asyncio.sleep(5)  # past the warm pool, to the steady rate
        first, (busy, total) = done, _cpu_seconds()
        await asyncio.sleep(seconds)
        count, (busy_now, total_now) = done - first, _cpu_seconds()
        for client in clients:
            assert client.cancel(), client.exception()
    return count / seconds, (busy_now - busy) / count, 100 * (busy_now - busy) / (total_now - total)


def service_load(scale: float) -> Iterator[Row]:
    clients = max(int(64 * scale), 4)
    report = load.run(60 * scale, clients)
    name = f"{clients} HTTP clients, with faults"
    yield Row(f"{name}: turns a second", report["turns_per_second"], "")
    failed = sum(report[how] for how in ("lost", "crossed", "wrong"))
    yield Row(f"{name}: lost, crossed or wrong, of {report['turns']:,}", failed, "", at_most=0)
    yield Row(f"{name}: the server's memory at the end", report["memory_mib"][-1], "MiB")
    yield Row(f"{name}: its growth, middle third to last", report["memory_growth_mib"], "MiB")


def throughput(scale: float) -> Iterator[Row]:
    for name, options in kinds_of_start().items():
        rate, cost, busy = asyncio.run(_sustain(max(20 * scale, 8), **options))
        yield Row(f"conversations a second, {name}", rate, "")
        yield Row(f"CPU a conversation, {name} (machine {busy:.0f}% busy)", cost, "s")
