"""Waiting with a limit, and background tasks that have an owner."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("kernelpool")


async def settled(future: asyncio.Future[Any], seconds: float | None) -> bool:
    """Whether the future is done within the time. Neither that nor a cancellation cancels it."""
    if not future.done():
        await asyncio.wait([future], timeout=seconds)
    return future.done()


async def within(work: Awaitable[T], seconds: float) -> T:
    """As asyncio.wait_for, which before Python 3.12 drops a cancellation that meets the result."""
    task = asyncio.ensure_future(work)
    # Fetching the error keeps asyncio from logging it as forgotten.
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    try:
        if await settled(task, seconds):
            return task.result()
    finally:
        if task.cancel():
            await settled(task, None)
    raise asyncio.TimeoutError


async def in_thread(function: Callable[[], T]) -> T:
    try:
        running = asyncio.get_running_loop().run_in_executor(None, function)
    except RuntimeError:  # the interpreter is exiting, and starts no more threads
        return function()
    return await running


def check_loop(loop: asyncio.AbstractEventLoop) -> None:
    """From another loop a call would wait for ever, as nothing there reads the sandbox."""
    if loop is not asyncio.get_running_loop():
        raise RuntimeError(
            "An AsyncPool and its sessions belong to the event loop that opened it. "
            "Use them within one asyncio.run(), or use Pool."
        )


def resolve(future: asyncio.Future[T], value: T) -> None:
    if not future.done():
        future.set_result(value)


class Tasks:
    """Work that goes on when its caller is cancelled, and that closing the pool waits for."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.get_running_loop().create_task(work)
        self._running.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.debug("a background task failed", exc_info=error)

    async def wait(self) -> None:
        while others := self._running - {asyncio.current_task()}:
            await asyncio.wait(others)
