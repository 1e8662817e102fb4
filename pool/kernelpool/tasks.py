"""Waiting with a limit, and background tasks that have an owner."""

from __future__ import annotations

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import IO, Any, TypeVar

from .errors import KernelPoolError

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
    """For disk I/O. A cancelled caller waits for it, so that what it uses can then be closed."""
    try:
        running = asyncio.get_running_loop().run_in_executor(None, function)
    except RuntimeError:  # the interpreter is exiting, and starts no more threads
        return function()
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await settled(running, None)
        raise


async def read_in_thread(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    """The chunks of an iterator that reads the disk."""
    while (chunk := await in_thread(lambda: next(chunks, None))) is not None:
        yield chunk


async def write_in_thread(chunks: AsyncIterator[bytes], file: IO[bytes]) -> None:
    async for chunk in chunks:
        await in_thread(functools.partial(file.write, chunk))
    await in_thread(file.flush)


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

    def spawn(self, work: Coroutine[Any, Any, T], *, awaited: bool = False) -> asyncio.Task[T]:
        """A failure is logged, unless the task is `awaited` by someone who reports it."""
        task = asyncio.get_running_loop().create_task(work)
        self._running.add(task)
        task.add_done_callback(lambda _: self._forget(task, awaited))
        return task

    def _forget(self, task: asyncio.Task[Any], awaited: bool) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            expected = awaited and isinstance(error, KernelPoolError | OSError | ValueError)
            level = logging.DEBUG if expected else logging.ERROR
            log.log(level, "a background task failed", exc_info=error)

    async def wait(self) -> None:
        while others := self._running - {asyncio.current_task()}:
            await asyncio.wait(others)
