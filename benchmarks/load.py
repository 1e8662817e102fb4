"""Many clients on one `kernelpool serve`, with faults mixed in.

    python benchmarks/load.py [--seconds 60] [--clients 64]

The clients belong to four tenants, which all use the same keys; one has a profile of its own. Each
client has a session, checks its `env`, and counts in it. A reply is *crossed* if it holds any mark
but its own cell's, *lost* if it does not come or raises, and *wrong* if its status or the count is
not what the cell must give. So is a tenant's count of cells that is not what its clients ran. The
server's memory is read every second.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import os
import random
import re
import secrets
import statistics
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

import kernelpool
from kernelpool import AsyncSession, Result

REPLY_TIMEOUT = 300  # seconds after which a reply counts as lost
TENANTS = 4
MARK = re.compile(r"mark-[0-9a-f]{12}")

# What follows the cell's own lines, the status that it must give, and its timeout.
FAULTS = {
    "error": ("1 / 0", "error", None),
    "flood": ("print('x' * 2_000_000)", "ok", None),
    "timeout": ("import time; time.sleep(600)", "timeout", 1),
    "crash": ("import ctypes; ctypes.string_at(0)", "crashed", None),
    "oom": ("rows = []\nwhile True: rows.append(b'x' * 10_000_000)", "oom", None),
}
# Of 1,000 turns. The faults that cost a sandbox are rare, or starting those is all that is timed.
MIX = {"cell": 801, "stream": 120, "file": 40, "error": 25, "hang_up": 6, "flood": 2}
MIX |= {"timeout": 2, "crash": 2, "oom": 2}


@dataclass
class Tally:
    turns: Counter[str] = field(default_factory=Counter)
    failures: Counter[str] = field(default_factory=Counter)
    examples: list[str] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)

    def fail(self, how: str, detail: str) -> None:
        self.failures[how] += 1
        if len(self.examples) < 5:
            self.examples.append(f"{how}: {detail[:300]}")


class Client:
    def __init__(self, session: AsyncSession, number: int, tally: Tally) -> None:
        self._number = number
        self._session = session
        self._tally = tally
        self._count = 0
        self.cells = 0

    async def work(self, seed: int, until: float) -> None:
        dice = random.Random(seed)
        while time.monotonic() < until:
            (kind,) = dice.choices(list(MIX), list(MIX.values()))
            self._tally.turns[kind] += 1
            try:
                await asyncio.wait_for(
                    self._turn(kind, f"mark-{secrets.token_hex(6)}"), REPLY_TIMEOUT
                )
            except Exception as error:
                self._tally.fail("lost", f"{kind}: {error!r}")
                await asyncio.sleep(0.1)

    async def _turn(self, kind: str, mark: str) -> None:
        if kind == "file":
            await self._session.files.write("mark", mark * 1000)
            if await self._session.files.read("mark") != mark.encode() * 1000:
                self._tally.fail("crossed", "a file came back changed")
            return
        self._count += 1
        self.cells += 1
        code = f"import os; assert os.environ['CLIENT'] == '{self._number}'\n"
        code += f"count = globals().get('count', 0) + 1; print('{mark}', count, flush=True)\n"
        if kind == "hang_up":
            await self._hang_up(code)
            return
        fault, status, timeout = FAULTS.get(kind, ("", "ok", None))
        streamed: list[object] = []
        started = time.perf_counter()
        result = await self._session.run(
            code + fault, timeout=timeout, on_output=streamed.append if kind == "stream" else None
        )
        if kind == "cell":
            self._tally.latencies.append(time.perf_counter() - started)
        if kind == "stream" and set(MARK.findall(str(streamed))) != {mark}:
            self._tally.fail("crossed", f"{mark} streamed {streamed}")
        self._judge(result, mark, status)

    async def _hang_up(self, code: str) -> None:
        # Only once it has counted, so that the next cell's count is known.
        with contextlib.suppress(ConnectionAbortedError):
            result = await self._session.run(
                f"{code}import time; time.sleep(600)", on_output=_hang_up_at_line_end
            )
            self._tally.fail("wrong", f"a cell that sleeps gave {result.status}")

    def _judge(self, result: Result, mark: str, status: str) -> None:
        if set(MARK.findall(result.stdout)) - {mark}:
            self._tally.fail("crossed", f"{mark} got {result.stdout}")
        elif result.status != status or not result.stdout.startswith(f"{mark} {self._count}\n"):
            self._tally.fail("wrong", f"{status} {self._count} was due, not {result.to_text()}")
            if counted := re.match(rf"{mark} (\d+)", result.stdout):
                self._count = int(counted[1])
        if result.status in ("timeout", "crashed", "oom"):
            self._count = 0


def _hang_up_at_line_end(output: dict[str, Any]) -> None:
    if output.get("text", "").endswith("\n"):
        raise ConnectionAbortedError


@contextlib.asynccontextmanager
async def service(*flags: str, **env: str) -> AsyncIterator[tuple[str, psutil.Process]]:
    process = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name("kernelpool"),
        *("serve", "--port=0", "--preload=none", "--memory=192m", "--log-level=warning"),
        *(f"--timeout={REPLY_TIMEOUT}", *flags),
        env=os.environ | env,
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        assert process.stdout
        if not (line := await process.stdout.readline()):
            raise RuntimeError("The service did not start.")
        yield line.decode().split()[-1], psutil.Process(process.pid)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.wait()


async def _lease(pool: Any, number: int) -> AsyncSession:
    profile = None if number % TENANTS else "large"
    return await pool.lease(f"c{number // TENANTS}", profile=profile, env={"CLIENT": str(number)})


async def _load(seconds: float, clients: int) -> dict[str, Any]:
    tally, memory = Tally(), []
    tokens = [secrets.token_hex(24) for _ in range(TENANTS)]
    tenants = {f"t{n}": {"tokens": [token]} for n, token in enumerate(tokens)}
    tenants["t0"] |= {"operator": True, "profiles": ["large"]}
    settings = {
        "KERNELPOOL_TENANTS": json.dumps(tenants),
        "KERNELPOOL_PROFILES": "large.memory=256m,large.warm=1",
    }
    async with contextlib.AsyncExitStack() as stack:
        url, server = await stack.enter_async_context(
            service(f"--max-sessions={clients}", **settings)
        )
        pools = [
            await stack.enter_async_context(
                kernelpool.connect_async(url, token=tokens[n % TENANTS])
            )
            for n in range(clients)
        ]
        sessions = await asyncio.gather(*(_lease(pool, n) for n, pool in enumerate(pools)))
        started = time.monotonic()
        workers = [Client(session, n, tally) for n, session in enumerate(sessions)]
        working = asyncio.gather(*(c.work(n, started + seconds) for n, c in enumerate(workers)))
        while not working.done():
            memory.append(round(server.memory_info().rss / 2**20, 1))
            await asyncio.wait([working], timeout=1)
        await working
        elapsed, stats = time.monotonic() - started, await pools[0].stats()
        await asyncio.gather(*(each.variables() for each in sessions))  # a hung-up cell has ended
        for n, pool in enumerate(pools[1:TENANTS], 1):
            ran, counted = sum(c.cells for c in workers[n::TENANTS]), (await pool.stats()).cells
            if ran != counted:
                tally.fail("wrong", f"t{n} ran {ran} cells, and has {counted} in its figures")
    times, third = sorted(tally.latencies), max(len(memory) // 3, 1)
    middle, last = memory[-2 * third :][:third], memory[-third:]
    return {
        "clients": clients,
        "seconds": round(elapsed, 1),
        "turns": tally.turns.total(),
        "turns_by_kind": dict(tally.turns),
        "turns_per_second": round(tally.turns.total() / elapsed, 1),
        **{how: tally.failures[how] for how in ("lost", "crossed", "wrong")},
        "examples": tally.examples,
        "cell_p50_ms": round(times[len(times) // 2] * 1000, 1) if times else None,
        "cell_p99_ms": round(times[len(times) * 99 // 100] * 1000, 1) if times else None,
        "sandbox_ends": stats.ends,
        "memory_mib": memory,
        # From the middle third to the last: the first holds the warming up.
        "memory_growth_mib": round(statistics.median(last) - statistics.median(middle), 1),
    }


def run(seconds: float = 60, clients: int = 64) -> dict[str, Any]:
    return asyncio.run(_load(seconds, clients))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()
    if options.clients < 1 or not options.seconds > 0:
        parser.error("--seconds and --clients must be more than 0")
    report = run(options.seconds, options.clients)
    for name, value in report.items():
        print(f"{name:<18} {json.dumps(value)}")
    return int(any(report[how] for how in ("lost", "crossed", "wrong")))


if __name__ == "__main__":
    sys.exit(main())
