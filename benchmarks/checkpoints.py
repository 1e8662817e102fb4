"""Checkpoints and the store."""

from __future__ import annotations

import asyncio
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from kernelpool import AsyncPool, Pool, Session

from .cells import small
from .contenders import checked, has_runc
from .timing import Row, Samples, median, milliseconds

_FRAMES = """
import numpy as np, pandas as pd
frames = [pd.DataFrame(np.random.default_rng(n).random((312_500, 10))) for n in range(4)]
"""
_FRAME = "import numpy as np, pandas as pd; frame = pd.DataFrame(np.random.random((1_250_000, 10)))"
_THINK_SECONDS = 0.6  # a model's turn takes longer than this


def checkpoints(scale: float) -> Iterator[Row]:
    times: dict[str, Samples] = defaultdict(list)
    with Pool(warm=0) as plain, Pool(checkpoints=True) as pool:
        sessions = {"off": plain.lease(), "on": pool.lease()}
        for session in sessions.values():
            checked(session)(_FRAMES)
        pool.wait()
        for name, session in sessions.items():
            times[f"{name}, hurried"] = [
                milliseconds(checked(session), small(n)) for n in range(200)
            ]
        for number in range(max(int(21 * scale), 3)):
            for name, session in sessions.items():
                time.sleep(_THINK_SECONDS)
                times[name].append(milliseconds(checked(session), small(number)))
        for _ in range(max(int(5 * scale), 2)):
            pool.wait()
            time.sleep(_THINK_SECONDS)
            started = time.perf_counter()
            assert sessions["on"].run("import os; os.abort()").state == "restored"
            assert checked(sessions["on"])("sum(map(len, frames))").value == "1250000"
            times["back"].append((time.perf_counter() - started) * 1000)
    yield Row(
        "crash to the next result, 100 MB restored", median(times["back"]), "ms", at_most=1000
    )
    for suffix, when in (("", "after a pause"), (", hurried", "straight after another")):
        extra = median(times[f"on{suffix}"]) - median(times[f"off{suffix}"])
        yield Row(f"checkpoints add to a small cell {when}", extra, "ms", at_most=2)


def store(scale: float) -> Iterator[Row]:
    times: dict[str, Samples] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, Pool(warm=0) as plain:
        with Pool(warm=0, checkpoints=True, store=folder) as pool:
            sessions = {"off": plain.lease(), "on": pool.lease("a")}
            for session in sessions.values():
                session.files.write("data.bin", os.urandom(100_000_000))
                checked(session)(_FRAME)
            written = []
            for number in range(max(int(11 * scale), 3)):
                for name, session in sessions.items():
                    _wait_until_saved(sessions["on"])
                    before = _files(folder)
                    times[name].append(milliseconds(checked(session), small(number)))
                _wait_until_saved(sessions["on"])
                written.append(sum(size for *_, size in _files(folder) - before))
            small_save = pool.lease("b").files.write
            times["few"] = [milliseconds(small_save, "f", str(n)) for n in range(21)]
        for number in range(count := int(50_000 * scale)):
            os.mkdir(home := f"{folder}/{number:064x}")
            Path(home, "lock").touch()
        with Pool(warm=0, checkpoints=True, store=folder) as pool:
            small_save = pool.lease("b").files.write
            while len(pool._core._leases._store.storage._sizes) < count:
                time.sleep(_THINK_SECONDS)
            times["many"] = [milliseconds(small_save, "f", str(n)) for n in range(21)]
    extra = median(times["on"]) - median(times["off"])
    yield Row("the store adds to a small cell after a pause", extra, "ms", at_most=2)
    what = "written for a small cell beside a 100 MB file and a 100 MB frame"
    yield Row(what, max(written) / 1e6, "MB", at_most=1)
    yield Row("a small file call, saved, with 2 keys in the store", median(times["few"]), "ms")
    yield Row(f"the same with {count:,} keys", median(times["many"]), "ms")


def _wait_until_saved(session: Session) -> None:
    while time.sleep(_THINK_SECONDS) or not session._core._autosave.is_settled:
        pass


def _files(folder: str) -> set[tuple[Path, int, int]]:
    return {(f, f.stat().st_mtime_ns, f.stat().st_size) for f in Path(folder).glob("*/*")}


async def _take_turns(count: int, folder: str) -> tuple[int, int, float]:
    """Each conversation sets a variable and a file, and later must find its own."""
    options = {"max_sessions": 8, "warm": 0, "preload": (), "lease_timeout": 300}
    options["backend"] = "oci" if has_runc() else "docker"  # which starts 2,000 of them sooner
    async with AsyncPool(store=folder, **options) as pool:
        most = right = 0

        async def client(numbers: range, second_turn: bool) -> None:
            nonlocal most, right
            for n in numbers:
                session = await pool.lease(f"chat-{n}")
                if second_turn:
                    result = await session.run("mine, open('mine.txt').read()")
                    right += result.value == repr((n, str(n)))
                else:
                    assert (await session.run(f"mine = {n}; open('mine.txt', 'w').write('{n}')")).ok
                stats = await pool.stats()
                most = max(most, stats.starting + stats.started - stats.destroyed)

        started = time.perf_counter()
        for second_turn in (False, True):
            await asyncio.gather(*(client(range(n, count, 4), second_turn) for n in range(4)))
        return right, most, time.perf_counter() - started


def sleepers(scale: float) -> Iterator[Row]:
    count = max(int(1000 * scale), 20)
    with tempfile.TemporaryDirectory() as folder:
        right, most, seconds = asyncio.run(_take_turns(count, folder))
    yield Row(
        f"{count:,} stored conversations: woke with a wrong state", count - right, "", at_most=0
    )
    yield Row(f"{count:,} stored conversations: most sandboxes at once", most, "", at_most=8)
    yield Row(f"{count:,} stored conversations: turns a second", 2 * count / seconds, "")
