"""Runs many leases through one pool, and counts all that should never happen.

    python tests/slow/soak.py                  # 1,000 leases, 16 at a time
    python tests/slow/soak.py --leases 30 --at-once 4
    python tests/slow/soak.py --leases 10000 --backend oci --preload    # about the cheapest

Every fifth lease meets an OOM, a timeout or a crash. Each leaves a marker and looks for the
others'. A quarter have their workspace on disk. The exit status is 0 only if every count is zero.
"""

import argparse
import asyncio
import gc
import os
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.append(str(Path(__file__).parents[2]))

from benchmarks.timing import machine_cpu_seconds
from kernelpool import AsyncPool, Limits
from support import containers, embedded
from support.cells import BLOW_UP, LOOP, PROCESSES, SEGFAULT, value_of

# Starts share the cores with each other and with the cells, so a slow call is not yet a hung one.
# These are far above what a loaded machine needs, and a hung call stays hung.
CELL_SECONDS = 120
HUNG_SECONDS = 600
# Python's allocator keeps some of what it has freed. In 1,000 leases, a leak of 10 KiB each would
# exceed this.
MEMORY_SLACK_MIB = 8

FAULTS = (
    ("oom", BLOW_UP, CELL_SECONDS),
    ("timeout", LOOP, 0.2),
    ("crashed", SEGFAULT, CELL_SECONDS),
    ("crashed", "import os; os.kill(os.getpid(), 9)", CELL_SECONDS),
)
LEAVE = """
import os, subprocess
{marker} = os.environ['{marker}'] = 'here'
for folder in ('/workspace', '/tmp', '/dev/shm'): open(folder + '/{marker}', 'w').close()
_ = subprocess.Popen(['{marker}', '600'], executable='sleep', start_new_session=True)
"""
LOOK = f"""{PROCESSES}
import os
_names = [*globals(), *os.environ, *(line.partition(chr(0))[0] for line in _found)]
for _folder in ('/workspace', '/tmp', '/dev/shm'): _names += os.listdir(_folder)
sorted({{name for name in _names if name.startswith('marker_')}})
"""
COUNTS = (
    "hung calls",
    "calls that raised",
    "wrong causes",
    "markers seen",
    "own markers lost",
    "sandboxes leased twice",
    "containers left",
    "descriptors gained",
    f"MiB of memory gained beyond {MEMORY_SLACK_MIB}",
)


class Soak:
    def __init__(self, pool, disk_pool):
        self.pools = (pool, pool, pool, disk_pool)
        self.counts = Counter(dict.fromkeys(COUNTS, 0))
        self.tenants = {}
        self.done = 0

    def note(self, count, number, detail):
        self.counts[count] += 1
        print(f"lease {number}: {count}: {detail}", flush=True)

    async def look(self, session, number, expected):
        found = value_of(await within_reason(session.run(LOOK)))
        if others := set(found) - {f"marker_{number}"}:
            self.note("markers seen", number, sorted(others))
        if not set(expected) <= set(found):
            self.note("own markers lost", number, found)
        if self.tenants.setdefault(session.sandbox_id, number) != number:
            self.note("sandboxes leased twice", number, session.sandbox_id)

    async def converse(self, number):
        marker = f"marker_{number}"
        pool = self.pools[number // 3 % len(self.pools)]  # so each meets every fault and key
        session = await within_reason(pool.lease(marker if number % 2 else None))
        try:
            await self.look(session, number, expected=[])
            value_of(await within_reason(session.run(LEAVE.format(marker=marker))))
            if number % 5 == 4:
                status, code, timeout = FAULTS[number // 5 % len(FAULTS)]
                result = await within_reason(session.run(code, timeout=timeout))
                if (result.status, result.workspace) != (status, "kept"):
                    self.note("wrong causes", number, f"not {status}: {result.notice}")
            await self.look(session, number, expected=[marker])
        finally:
            await within_reason(session.close())

    async def work(self, numbers):
        for number in numbers:
            try:
                await self.converse(number)
            except Hung:
                self.note("hung calls", number, f"no answer in {HUNG_SECONDS} s")
            except AssertionError as error:
                self.note("wrong causes", number, f"a harmless cell failed: {error}")
            except Exception as error:
                self.note("calls that raised", number, repr(error))
            self.done += 1
            if self.done % 100 == 0:
                print(f"{self.done} leases done", flush=True)

    async def round(self, numbers, at_once):
        """Returns the descriptors and the MiB that the process holds once the pool is at rest."""
        shared = iter(numbers)
        await asyncio.gather(*(self.work(shared) for _ in range(at_once)))
        for pool in set(self.pools):
            await within_reason(pool.wait())
            # A sandbox is destroyed in the background, and holds descriptors until then.
            await within_reason(pool._core._tasks.wait())
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return len(os.listdir("/proc/self/fd")), pages * os.sysconf("SC_PAGE_SIZE") // 2**20


class Hung(Exception):
    pass


async def within_reason(call):
    # Not wait_for: that waits for the cancellation, which a hung call may not heed either.
    task = asyncio.ensure_future(call)
    await asyncio.wait([task], timeout=HUNG_SECONDS)
    if not task.done():
        task.cancel()
        raise Hung
    return task.result()


async def soak(leases, at_once, backend, preload):
    # Each OOM fills the limit, so it is kept small.
    options = {"backend": backend, "timeout": CELL_SECONDS}
    if preload:
        options |= {"limits": Limits(memory="512m")}
    else:
        options |= {"limits": Limits(memory="256m"), "preload": ()}
    with (embedded if backend == "oci" else containers).watching() as remains:
        pool = AsyncPool(max_sessions=at_once, lease_timeout=HUNG_SECONDS, **options)
        options["limits"] = Limits(memory=options["limits"].memory, disk="64m")
        disk_pool = AsyncPool(max_sessions=at_once, lease_timeout=HUNG_SECONDS, warm=1, **options)
        run = Soak(pool, disk_pool)
        try:
            await asyncio.gather(pool.wait(), disk_pool.wait())
            assert remains(), "the count of containers left would see none of this pool's"
            # The first leases pay for imports and buffers, so growth is counted from after them.
            first = min(max(leases // 10, at_once), leases // 2)
            descriptors, memory = await run.round(range(first), at_once)
            descriptors_after, memory_after = await run.round(range(first, leases), at_once)
        finally:
            await within_reason(asyncio.gather(pool.close(), disk_pool.close()))
        run.counts["containers left"] = len(remains())
    run.counts["descriptors gained"] = max(descriptors_after - descriptors, 0)
    run.counts[COUNTS[-1]] = max(memory_after - memory - MEMORY_SLACK_MIB, 0)
    print(
        f"descriptors {descriptors} to {descriptors_after}, memory {memory} to {memory_after} MiB"
    )
    print(await pool.stats(), await disk_pool.stats(), sep="\n")
    return run.counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--leases", type=int, default=1000, help="default: 1000")
    parser.add_argument("--at-once", type=int, default=16, help="default: 16")
    parser.add_argument("--backend", choices=("docker", "oci"), default="docker")
    parser.add_argument("--preload", action="store_true", help="the default preload, not none")
    options = parser.parse_args()
    if min(options.leases, options.at_once) < 1:
        parser.error("--leases and --at-once must be 1 or more")
    os.environ.setdefault("KERNELPOOL_BASE", "host")
    started, busy = time.monotonic(), machine_cpu_seconds()
    counts = asyncio.run(soak(**vars(options)))
    cpu = (machine_cpu_seconds() - busy) / options.leases * 1000
    print(f"{options.leases} leases, {options.at_once} at once, {time.monotonic() - started:.0f} s")
    print(f"{cpu:.0f} ms of the whole machine's CPU time a lease")
    for name, count in counts.items():
        print(f"{count:6}  {name}")
    return int(any(counts.values()))


if __name__ == "__main__":
    sys.exit(main())
