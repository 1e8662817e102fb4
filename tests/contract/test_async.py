"""The asyncio API. Each pool costs starts, so each test tells a longer story."""

import asyncio

import pytest

from kernelpool import Closed, FileInfo
from support.cells import GATED, SEGFAULT, SLEEP, value_of


async def started(session, code):
    printed = asyncio.Event()
    task = asyncio.create_task(session.run(code, on_output=lambda _: printed.set()))
    await asyncio.wait_for(printed.wait(), 60)
    return task


async def test_keyed_conversation_streams_stops_and_moves_files(async_pool, tmp_path):
    session, twin = await asyncio.gather(async_pool.lease("async"), async_pool.lease("async"))
    await session.run("x = 1")
    async with async_pool.lease("async") as again:
        assert value_of(await again.run("x")) == value_of(await twin.run("x")) == 1
    assert (await async_pool.get("async")).key == "async"
    assert "async" in [listed.key for listed in await async_pool.sessions()]
    assert "x" in [variable.name for variable in await session.variables()]

    tasks = []

    async def on_output(output):
        tasks.append(asyncio.current_task())
        if len(tasks) == 1:
            await session.files.write("go", "")

    assert (await session.run(GATED, on_output=on_output)).ok
    assert set(tasks) == {asyncio.current_task()}

    cell = await started(session, SLEEP)
    await session.interrupt()
    assert (await cell).status == "interrupted"

    cell = await started(session, SLEEP)
    cell.cancel()
    with pytest.raises(asyncio.CancelledError):
        await cell
    assert value_of(await asyncio.wait_for(session.run("x"), 30)) == 1

    (tmp_path / "up.txt").write_text("up")
    await session.files.upload(tmp_path / "up.txt")
    assert await session.files.list() == [FileInfo("up.txt", 2)]
    assert (await session.files.download("up.txt", tmp_path / "down.txt")).read_text() == "up"
    await session.files.remove("up.txt")
    with pytest.raises(FileNotFoundError):
        await session.files.read("up.txt")

    await session.close()
    assert await async_pool.get("async") is None


async def test_lease_without_a_key_survives_a_crash_and_ends_with_its_block(async_pool):
    async with async_pool.lease() as session:
        await session.files.write("kept.txt", "kept")
        result = await session.run(SEGFAULT)
        assert (result.status, result.state, result.workspace) == ("crashed", "lost", "kept")
        assert await session.files.read("kept.txt") == b"kept"
        await session.reset()
        assert await session.files.list() == []
    with pytest.raises(Closed):
        await session.run("1")
    assert value_of(await async_pool.run("PREPARED")) == "yes"
