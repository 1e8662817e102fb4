"""A pool with a store: calls that meet a close or an expiry, and files that cannot be saved."""

import asyncio
import hashlib
import threading

import pytest

from kernelpool import AsyncPool, BackendError, Closed, Limits, PoolBusy
from kernelpool.server.tenant_settings import tenant_id
from kernelpool.store import record
from support import containers
from support.server import TOKEN, Server
from support.stores import folder_only
from support.waiting import eventually


@pytest.fixture
def sleeper(open_pool):
    with open_pool() as pool:
        pool.lease("a").run("x = 1")


def test_woken_session_whose_sandbox_is_removed_still_gives_up_its_slot(sleeper, open_pool):
    pool = open_pool(max_sessions=1)
    session = pool.lease("a")
    session.run("x = 2")
    containers.remove(session.sandbox_id)
    eventually(lambda: session.sandbox_id is None)

    pool.lease().close()
    result = session.run("x")
    assert (result.value, result.state) == ("1", "lost")


def test_call_that_meets_the_close_of_a_sleeping_session_leaves_nothing(
    sleeper, pool_options, store
):
    async def main():
        async with AsyncPool(**pool_options, store=store.location) as pool:
            session = await pool.get("a")
            outcomes = await asyncio.gather(
                session.close(), session.run("x"), return_exceptions=True
            )
            assert list(map(type, outcomes)) == [type(None), Closed]
            assert await pool.get("a") is None

    asyncio.run(main())
    assert store.homes() == []


def test_session_whose_close_goes_through_late_does_not_go_on_unsaved(open_pool, monkeypatch):
    pool, thaw = open_pool(checkpoints=True), threading.Event()
    session = pool.lease("a")
    claim = session._core._store._record._claim
    delete = claim.delete
    with monkeypatch.context() as patch:
        patch.setattr(claim, "delete", lambda *given: thaw.wait() and delete(*given))
        patch.setattr(record, "ANSWER_SECONDS", 0.5)
        with pytest.raises(BackendError, match="did not answer in time"):
            session.close()
    thaw.set()
    session.run("x = 1")
    eventually(lambda: not pool.sessions(), 20)
    with pytest.raises(Closed):
        session.run("x")


def test_pool_that_closes_as_a_session_wakes_reports_no_loss(
    sleeper, pool_options, open_pool, store
):
    async def main():
        async with AsyncPool(**pool_options, store=store.location) as pool:
            waking = asyncio.ensure_future((await pool.get("a")).run("x"))
            for _ in range(3):
                await asyncio.sleep(0)
        with pytest.raises(Closed):
            await waking

    asyncio.run(main())
    result = open_pool().lease("a").run("x")
    assert (result.value, result.notice) == ("1", None)


def test_expired_session_that_finds_no_slot_is_told_later_that_it_expired(
    sleeper, open_pool, store
):
    pool = open_pool(max_sessions=1, max_waiting=0)
    session = pool.get("a")
    store.make_older(10**9)
    with pool.lease(), pytest.raises(PoolBusy):
        session.run("x")
    assert "had expired" in session.run("x").notice


def test_listed_handle_of_a_closed_session_cannot_reach_the_next_one(
    pool_options, store, open_pool
):
    async def main():
        async with AsyncPool(**pool_options, store=store.location) as pool:
            session = await pool.lease("a")
            await session.files.write("f", "x")
            # As when a listing that began before a close ends after it.
            earlier = ("a", session._core.arguments, session._core.source, "0123456789abcdef")
            old = pool._core._leases._new(*earlier)
            with pytest.raises(Closed, match="newer one"):
                await old.resume()
            await pool._core._leases._new(*earlier).close()

    asyncio.run(main())
    result = open_pool().lease("a").run("open('f').read()")
    assert (result.value, result.notice) == ("'x'", None)


@folder_only
def test_newer_format_is_left_alone_though_a_backup_dropped_the_empty_files(
    sleeper, open_pool, store
):
    (manifest,) = store.location.glob("*/manifest")
    manifest.write_bytes(newer := manifest.read_bytes().replace(b"store 2", b"store 3"))
    for name in ("lock", "asleep"):
        manifest.with_name(name).unlink()
    with pytest.raises(ValueError, match="Upgrade kernelpool"):
        open_pool().lease("a")
    assert manifest.read_bytes() == newer


def test_folder_that_a_cell_locks_is_not_taken_for_an_empty_one(open_pool):
    session = open_pool(checkpoints=True).lease("a")
    session.files.write("d/f", "x")
    session.run("import os; os.chmod('d', 0o644); x = 1")
    eventually(lambda: session._core._autosave.is_settled)
    containers.remove(session.sandbox_id)
    eventually(lambda: session.sandbox_id is None)
    result = session.run("x")
    assert (result.value, result.workspace) == ("1", "lost")
    assert "could not be kept: d/" in result.notice


def test_file_with_too_long_a_path_is_reported_and_not_given_up_to_make_room(open_pool, caplog):
    pool = open_pool(checkpoints=True, max_sessions=1, lease_timeout=1)
    session = pool.lease("a")
    session.run("import os; deep = 'p/' * 512; os.makedirs(deep); open(deep + 'f', 'w').close()")
    assert "too long a path" in eventually(lambda: session.run("1").notice)
    while "stays awake" not in caplog.text:
        with pytest.raises(PoolBusy):
            pool.lease()
    result = session.run("os.listdir(deep)")
    assert (result.value, result.workspace) == ("['f']", "kept")
    session.close()


def test_files_that_a_smaller_workspace_cannot_hold_are_reported_and_logged(open_pool, caplog):
    with open_pool() as pool:
        pool.lease("a").files.write("f", bytes(3_000_000))
    result = open_pool(limits=Limits(memory="512m", workspace="1m")).lease("a").run("1")
    assert (result.state, result.workspace) == ("restored", "lost")
    assert "files could not be restored" in caplog.text


@folder_only
def test_state_beside_a_tombstone_is_served(open_pool, pool_options, store):
    """Format 1 left both when a later state was over store_size."""
    with open_pool() as pool:
        pool.lease(key := f"{tenant_id(TOKEN)}/a").files.write("f", "x")
    (store.location / f"{hashlib.sha256(key.encode()).hexdigest()}.gone").touch()
    with Server(**pool_options, store=store.location) as server:
        assert server.http.get("/v1/sessions/a/files/f").text == "x"
