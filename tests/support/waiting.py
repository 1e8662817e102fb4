"""Waiting for what gives no event of its own, such as a container's removal."""

import asyncio
import time


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.02)
    return value


async def eventually_async(condition, seconds=60):
    """`condition` is a plain function; it runs on a thread, so it may block."""
    return await asyncio.to_thread(eventually, condition, seconds)
