"""Whose request goes first when one tenant keeps the service busy."""

import asyncio

import pytest

from kernelpool.server import precedence
from kernelpool.server.precedence import BUSY_RATE, QUIET_RATE, Precedence


@pytest.fixture
async def flooded():
    turns = Precedence()
    for _ in range(BUSY_RATE):
        await turns.turn("flood")
    return turns


async def is_held(turns, tenant):
    request = asyncio.ensure_future(turns.turn(tenant))
    await asyncio.sleep(0)
    return request.cancel()


async def test_busy_tenant_waits_for_a_quiet_ones_request_and_nobody_else_does(
    flooded, monkeypatch
):
    monkeypatch.setattr(precedence, "LONGEST_HOLD", 600)
    assert not await is_held(flooded, "flood")
    with await flooded.turn("quiet"):
        assert await is_held(flooded, "flood")
        assert not await is_held(flooded, "third")
    await asyncio.wait_for(flooded.turn("flood"), 60)


async def test_long_request_holds_nobody_for_long_and_the_next_cannot_follow_at_once(flooded):
    with await flooded.turn("quiet"):
        await asyncio.wait_for(flooded.turn("flood"), 60)
        with await flooded.turn("quiet"):
            assert not await is_held(flooded, "flood")


async def test_tenant_that_is_neither_busy_nor_quiet_holds_nobody(flooded):
    for _ in range(QUIET_RATE):
        await flooded.turn("steady")
    with await flooded.turn("steady"):
        assert not await is_held(flooded, "flood")


async def test_tenants_that_are_not_busy_never_wait():
    turns = Precedence()
    with await turns.turn("a"):
        assert not await is_held(turns, "b")
