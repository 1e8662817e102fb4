"""The byte stream to a sandbox."""

from __future__ import annotations

import asyncio
import gc
import os
import random
import struct
import threading
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelpool.backends import Sandbox
from kernelpool.backends.docker.demux import STDERR_TAIL, Demultiplexer
from kernelpool.limits import MIB
from support.daemons import Daemon

from .probe import Opener, ask, python, read_exactly


async def echo(sandbox: Sandbox, size: int) -> None:
    data = random.Random(size).randbytes(size)
    for start in range(0, size, 700_001):
        sandbox.write(data[start : start + 700_001])
    same = await read_exactly(sandbox, size) == data
    assert same


@given(st.lists(st.tuples(st.sampled_from([1, 2]), st.binary(max_size=30))), st.integers(1, 50))
def test_frames_come_apart_however_they_are_cut(frames: list[tuple[int, bytes]], step: int) -> None:
    wire = b"".join(struct.pack(">B3xI", stream, len(data)) + data for stream, data in frames)
    splitter = Demultiplexer()
    stdout = b"".join(splitter.feed(wire[at : at + step]) for at in range(0, len(wire), step))
    assert stdout == b"".join(data for stream, data in frames if stream == 1)
    assert splitter.stderr == b"".join(data for stream, data in frames if stream == 2)


async def test_a_hundred_megabytes_come_back_in_order(open_backend: Opener) -> None:
    await echo(await (await open_backend(command=("cat",))).start(), 100 * MIB)


@pytest.mark.parametrize("transport", ["tcp", "tls"])
async def test_stream_works_over_a_port(
    open_backend: Opener, image: str, monkeypatch: pytest.MonkeyPatch, transport: str
) -> None:
    with Daemon(tcp=True, tls=transport == "tls") as daemon:
        daemon.load(image)
        daemon.use(monkeypatch)
        rig = await open_backend(command=("cat",), image=None)
        assert rig.engine.remote
        sandbox = await rig.start()
        await echo(sandbox, 1)
        await echo(sandbox, 20 * MIB)
        assert not (await rig.destroy(sandbox)).engine_lost
        assert daemon.containers() == []


async def test_first_and_last_words_of_a_short_life_arrive(open_backend: Opener) -> None:
    code = "import sys; print('first'); sys.stderr.write('e' * 10**6 + 'last'); sys.exit(3)"
    rig = await open_backend(command=python(code))
    sandbox = await rig.start()
    sandbox.write(bytes(8 * MIB))  # never read, so the write fails
    assert await read_exactly(sandbox, 6) == b"first\n"
    assert [await sandbox.read(), await sandbox.read()] == [b"", b""]
    ending = await rig.destroy(sandbox)
    assert (ending.exit_code, ending.oom, ending.engine_lost) == (3, False, False)
    assert ending.stderr == "e" * (STDERR_TAIL - 4) + "last"
    sandbox.write(b"too late")


async def test_unread_output_holds_the_sandbox_back_and_does_not_block_its_end(
    daemon: Daemon, open_backend: Opener
) -> None:
    # It floods until its output has been stuck for a second, then reports how much got out.
    flood = """
        import os, select, time
        os.set_blocking(1, False)
        sent = 0
        while sent < 2**28 and select.select([], [1], [], 1)[1]:
            sent += os.write(1, bytes(4096))
        open(f"/workspace/{sent}", "w").close()
        time.sleep(600)
    """
    rig = await open_backend(command=python(flood))
    sandbox = await rig.start()
    waiting = ["sh", "-c", 'until [ -n "$(ls)" ]; do sleep 0.1; done; ls']
    report = daemon.client.exec_create(sandbox.id, waiting)
    assert int(await asyncio.to_thread(daemon.client.exec_start, report)) < 16 * MIB
    assert not (await rig.destroy(sandbox)).engine_lost
    assert daemon.containers() == []


async def test_flood_on_stderr_leaves_the_loop_its_timers(open_backend: Opener) -> None:
    rig = await open_backend(command=("sh", "-c", "cat /dev/zero >&2"))
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for((await rig.start()).read(), 0.3)


async def test_cancelled_read_loses_nothing(open_backend: Opener) -> None:
    sandbox = await (await open_backend()).start()
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(sandbox.read(), 0.01)
    assert await ask(sandbox, "1 + 1") == 2


async def test_idle_sandbox_costs_one_descriptor_no_thread_and_little_memory(
    daemon: Daemon, open_backend: Opener
) -> None:
    def usage() -> tuple[int, int, int]:
        gc.collect()
        files = len(os.listdir("/proc/self/fd"))
        return files, threading.active_count(), tracemalloc.get_traced_memory()[0]

    async def add() -> None:
        await echo(await rig.start(), MIB)

    rig = await open_backend(command=("cat",))
    await add()
    tracemalloc.start()
    try:
        before = usage()
        await asyncio.gather(*(add() for _ in range(20)))
        files, threads, memory = (now - then for now, then in zip(usage(), before, strict=True))
    finally:
        tracemalloc.stop()
    assert files <= 20
    assert threads <= 0
    assert memory < 20 * 30_000
