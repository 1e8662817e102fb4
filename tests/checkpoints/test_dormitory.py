"""The races of going to sleep, staged on sessions that have no sandbox."""

import asyncio
from unittest.mock import Mock

import pytest

from kernelpool.config import Settings
from kernelpool.pool.dormitory import Dormitory
from kernelpool.pool.store import Store
from kernelpool.session import AsyncSession
from kernelpool.session.checkpoint import State
from kernelpool.tasks import Tasks


@pytest.fixture
async def stage(tmp_path):
    settings, tasks = Settings(store=tmp_path), Tasks()
    dormitory = Dormitory(Store(settings), settings, Mock(), tasks)

    def idle_session(key, seconds, during_capture=lambda: None):
        async def capture(insist):
            during_capture()
            return State("image")

        session = AsyncSession(key, settings, Mock(), tasks, Mock())
        session._capture = capture
        session._expiry.last_used -= seconds
        return session

    yield dormitory, idle_session
    await tasks.wait()


async def test_call_that_comes_just_as_a_session_is_chosen_lets_another_go(stage):
    dormitory, idle_session = stage
    busy, other = sessions = [idle_session("busy", 20), idle_session("other", 10)]

    dormitory.make_room(sessions, 1)
    assert list(dormitory.drowsy) == [busy]
    with busy._in_use():
        async with busy._turns.take():
            await asyncio.wait_for(asyncio.shield(dormitory.drowsy[busy]), 30)
            dormitory.make_room(sessions, 1)
            await dormitory.drowsy[other]

    assert dict(dormitory.handles) == {"other": other}


async def test_session_that_is_used_while_it_is_saved_stays_awake(stage, tmp_path):
    dormitory, idle_session = stage
    session = idle_session("a", 10, during_capture=lambda: session._expiry.touch())

    dormitory.on_idle(session)
    await dormitory.drowsy[session]

    assert await dormitory.holds("a")
    assert not session._seat.wake
    assert [file.suffix for file in tmp_path.iterdir()] == [".awake"]
