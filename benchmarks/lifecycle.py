"""Getting a sandbox, losing one, and moving files through one."""

from __future__ import annotations

import contextlib
import os
import subprocess
import tempfile
import time
import tracemalloc
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from kernelpool import Pool

from . import contenders
from .cells import BARE, ONE_SHOT, image_of, small
from .contenders import checked
from .timing import Row, Samples, median, milliseconds

_DEADLINE = 0.2
_LEAK = "rows = []\nwhile True: rows.append(b'x' * 10_000_000)"


def leases(scale: float) -> Iterator[Row]:
    times: dict[str, Samples] = defaultdict(list)
    with Pool(backend="docker") as pool, contenders.docker_run(image_of(pool)) as command:
        for number in range(max(int(12 * scale), 2)):
            pool.wait()
            times[ONE_SHOT].append(milliseconds(contenders.one_shot(command), f"print({number})"))
            with pool.lease():
                while not pool.stats().starting:  # the refill that this lease causes
                    time.sleep(0.005)
                time.sleep(0.05)
                started = time.perf_counter()
                session = pool.lease()
                checked(session)(small(number))
                times["first"].append((time.perf_counter() - started) * 1000)
            session.files.write("data.csv", "a,b\n" * 1000)
            for status, code, limit in (("timeout", "while 1: 0", _DEADLINE), ("oom", _LEAK, 30)):
                pool.wait()
                started = time.perf_counter()
                assert session.run(code, timeout=limit).status == status
                if status == "timeout":
                    times["late"].append((time.perf_counter() - started - limit) * 1000)
                times[status].append(milliseconds(checked(session), "open('data.csv').read(3)"))
            session.close()
    shot = (ONE_SHOT, median(times[ONE_SHOT]))
    yield Row("lease to first result, during a refill", median(times["first"]), "ms", *shot, 0.02)
    yield Row("deadline to control returned", median(times["late"]), "ms", *shot, 0.2)
    yield Row("timeout to the next cell's result", median(times["timeout"]), "ms", *shot, 0.3)
    yield Row("OOM to the next cell's result", median(times["oom"]), "ms", *shot, 0.3)


def cold_starts(scale: float) -> Iterator[Row]:
    times: dict[str, Samples] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        pools = {
            name: stack.enter_context(Pool(warm=0, **options))
            for name, options in contenders.kinds_of_start().items()
        }
        for _ in range(max(int(10 * scale), 2)):
            for name, pool in pools.items():
                time.sleep(0.3)  # the last sandbox is being destroyed
                started = time.perf_counter()
                with pool.lease() as session:
                    checked(session)("1")
                    times[name].append((time.perf_counter() - started) * 1000)
            time.sleep(0.3)
            started = time.perf_counter()
            with contenders.bare_kernel() as run:
                run("1")
                times[BARE].append((time.perf_counter() - started) * 1000)
    for name in pools:
        target = 1 if name.startswith("preload=()") else None
        yield Row(
            f"cold start, {name}", median(times[name]), "ms", BARE, median(times[BARE]), target
        )


def _stream(command: list[str], source: Path, sink: Path) -> None:
    with source.open("rb") as given, sink.open("wb") as taken:
        subprocess.run(command, stdin=given, stdout=taken, check=True)


def files(scale: float) -> Iterator[Row]:
    size = 100 * 10**6
    times: dict[str, Samples] = defaultdict(list)
    with (
        Pool(warm=0, backend="docker") as pool,
        contenders.docker_run(image_of(pool)) as command,
        tempfile.TemporaryDirectory() as folder,
    ):
        session, null = pool.lease(), Path(os.devnull)
        source, copy = Path(folder, "big"), Path(folder, "copy")
        source.write_bytes(os.urandom(size))
        for _ in range(max(int(7 * scale), 2)):
            times["upload"].append(milliseconds(session.files.upload, source))
            times["download"].append(milliseconds(session.files.download, "big", copy))
            assert copy.stat().st_size == size
            session.files.remove("big")
            copy.unlink()
            # The stream alone, without the container's start and end.
            start = milliseconds(_stream, [*command, "cat"], null, null)
            times["cat"].append(milliseconds(_stream, [*command, "cat"], source, copy) - start)
            copy.unlink()
        tracemalloc.start()
        session.files.upload(source)
        session.files.download("big", copy)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    cat = ("docker run -i cat", median(times["cat"]))
    for way in ("upload", "download"):
        yield Row(f"100 MB {way}", median(times[way]), "ms", *cat, 2)
    yield Row("host memory for both, at its peak", peak / 1e6, "MB")
