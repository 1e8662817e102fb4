"""What sandboxes cost at rest and in numbers."""

from __future__ import annotations

import gc
import os
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from kernelpool import Pool, Session

from . import load
from .cells import small
from .contenders import NO_SNAPSHOT, WITHOUT_SNAPSHOT, checked
from .timing import Row, machine_cpu_seconds, median, milliseconds, proc_size

_SPARE_MEMORY = 2 * 10**9
_REST_SECONDS = 3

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
    seconds = max(10 * scale, 2)
    with Pool(warm=0, **WITHOUT_SNAPSHOT) as pool:
        yield Row(f"idle sandbox, {NO_SNAPSHOT}: private memory", _usage(pool.lease())[0], "MB")
    for name, options, most in (("preload=()", {"preload": ()}, 50), ("default preload", {}, 25)):
        with Pool(warm=0, **options) as pool:
            session = pool.lease()
            memory = _usage(session)[0]
            yield Row(f"idle sandbox, {name}: private memory", memory, "MB", at_most=most)
            if not options:
                yield Row("idle sandbox: CPU", _idle_percent(session, seconds), "% of a core")


def _idle_percent(session: Session, seconds: float) -> float:
    before, start = _usage(session)[1], _usage(session)[1]
    time.sleep(seconds)
    spent = _usage(session)[1] - start - (start - before)  # less the cell that asks
    return max(spent, 0) / seconds / 10


def crowd(scale: float) -> Iterator[Row]:
    return _crowd(scale, "docker", "Docker")


def crowd_embedded(scale: float) -> Iterator[Row]:
    return _crowd(scale, "oci", "runc")


def _crowd(scale: float, backend: str, name: str) -> Iterator[Row]:
    wanted = max(int(500 * scale), 4)

    def cells(pick: list[Session]) -> float:
        numbers = range(max(int(1000 * scale), 20))
        return median([milliseconds(checked(random.choice(pick)), small(n)) for n in numbers])

    def converse(_: int) -> Session | None:
        # Where there is no snapshot they may not all fit, and the machine must not run out.
        if proc_size("meminfo", "MemAvailable") < _SPARE_MEMORY:
            return None
        session = pool.lease()
        for number in range(7):
            checked(session)(small(number))
        return session

    with Pool(backend=backend, max_sessions=wanted) as pool, ThreadPoolExecutor(8) as clients:
        sessions = [pool.lease()]
        pool.wait()
        alone, before = cells(sessions), _memory()
        sessions += filter(None, clients.map(converse, range(wanted - 1)))
        pool.wait()
        one, any_one = cells(sessions[-1:]), cells(sessions)
        busy, after = machine_cpu_seconds(), _memory()
        time.sleep(_REST_SECONDS)
        resting = (machine_cpu_seconds() - busy) / _REST_SECONDS * 100
        descriptors = len(os.listdir("/proc/self/fd"))
    count = len(sessions)
    machine, own = (
        (now - then) / max(count - 1, 1) for now, then in zip(after, before, strict=True)
    )
    yield Row(f"idle sessions, default preload, {name}", count, "", at_least=wanted)
    yield Row("with them, the whole machine's memory in use", after[0], "MB")
    yield Row("the whole machine's memory a session", machine, "MB")
    yield Row("the pool's own memory a session", own, "MB", at_most=0.5)
    yield Row("with them, the whole machine's CPU", resting, "% of a core")
    yield Row("with them, the pool's descriptors", descriptors, "")
    among = f"small cell among {count} live sessions"
    yield Row(f"{among}, the same session", one, "ms", "one session", alone, 1.5)
    yield Row(f"{among}, a random one each time", any_one, "ms", "one session", alone, 1.5)


def _memory() -> tuple[float, float]:
    """In MB: all that the machine cannot reclaim, and this process's share."""
    gc.collect()
    used = proc_size("meminfo", "MemTotal") - proc_size("meminfo", "MemAvailable")
    return used / 1e6, proc_size("self/status", "RssAnon") / 1e6


def service_load(scale: float) -> Iterator[Row]:
    clients = max(int(64 * scale), 4)
    report = load.run(60 * scale, clients)
    name = f"{clients} HTTP clients, with faults"
    yield Row(f"{name}: turns a second", report["turns_per_second"], "")
    failed = sum(report[how] for how in ("lost", "crossed", "wrong"))
    yield Row(f"{name}: lost, crossed or wrong, of {report['turns']:,}", failed, "", at_most=0)
    yield Row(f"{name}: the server's memory at the end", report["memory_mib"][-1], "MiB")
    yield Row(f"{name}: its growth, middle third to last", report["memory_growth_mib"], "MiB")
