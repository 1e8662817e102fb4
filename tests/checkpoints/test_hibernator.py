"""The races of going to sleep, staged on a backend with no engine."""

import asyncio
from unittest import mock

import pytest

from kernelpool.pool import LocalPool
from kernelpool.session.lifecycle import State
from kernelpool.session.recovery.checkpoint import SavedState
from support import fake_backend


@pytest.fixture
async def stage(tmp_path, monkeypatch):
    monkeypatch.setattr(fake_backend, "START_SECONDS", 0)
    with mock.patch("kernelpool.pool.pool.create_backend", lambda _: fake_backend.FakeBackend()):
        pool = LocalPool(store=tmp_path, max_sessions=2)

    async def idle_session(key, seconds, during_capture=lambda: asyncio.sleep(0)):
        async def capture(**_):
            await during_capture()
            return SavedState("image")

        session = await pool.lease(key)
        session._capture.to_sleep = capture
        session.expiry.last_used -= seconds
        return session

    await pool.open()
    yield pool, pool._leases.hibernator, idle_session
    await pool.close()


async def test_call_that_comes_just_as_a_session_is_chosen_lets_another_go(stage):
    pool, hibernator, idle_session = stage
    busy, other = sessions = [await idle_session("busy", 20), await idle_session("other", 10)]

    leases = pool._leases
    waiter = asyncio.create_task(leases.admission.enter(busy.source.new_slot(), 30))
    await asyncio.sleep(0)
    hibernator.make_room(leases.live, leases.admission)
    assert list(hibernator.suspending) == [busy]
    with busy.in_use():
        async with busy._queue.turn():
            await asyncio.wait_for(asyncio.shield(hibernator.suspending[busy]), 30)
            hibernator.make_room(leases.live, leases.admission)
            await hibernator.suspending[other]
            await waiter

    assert [session.lifecycle.state for session in sessions] == [State.ACTIVE, State.SUSPENDED]


async def test_session_that_is_used_while_it_is_saved_stays_awake(stage, tmp_path):
    _, hibernator, idle_session = stage
    session = await idle_session("a", 10, during_capture=lambda: session.interrupt())

    hibernator.suspend(session, insist=True)
    await hibernator.suspending[session]

    assert (await session._store._record.lease()).id == session.id
    assert session.lifecycle.state is State.ACTIVE
    assert sorted(file.name for file in tmp_path.glob("*/*")) == ["lock", "manifest"]
