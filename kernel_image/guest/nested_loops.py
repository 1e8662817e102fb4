"""Lets a cell call asyncio.run(), as a script would, although the kernel's loop is running."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any


def _inside_kernel_loop() -> bool:
    on_main = threading.current_thread() is threading.main_thread()
    return on_main and asyncio._get_running_loop() is not None  # noqa: SLF001  (no public equivalent)


@contextlib.contextmanager
def _loop_set_aside() -> Iterator[None]:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    if task:
        asyncio._leave_task(loop, task)  # noqa: SLF001  (no public equivalent)
    asyncio._set_running_loop(None)  # noqa: SLF001  (no public equivalent)
    try:
        yield
    finally:
        asyncio._set_running_loop(loop)  # noqa: SLF001  (no public equivalent)
        asyncio.set_event_loop(loop)
        if task:
            asyncio._enter_task(loop, task)  # noqa: SLF001  (no public equivalent)


def allow() -> None:
    run, run_until_complete = asyncio.run, asyncio.BaseEventLoop.run_until_complete

    @functools.wraps(run)
    def nested_run(main: Any, **options: Any) -> Any:
        with _loop_set_aside() if _inside_kernel_loop() else contextlib.nullcontext():
            return run(main, **options)

    @functools.wraps(run_until_complete)
    def nested_run_until_complete(self: asyncio.BaseEventLoop, future: Any) -> Any:
        if not _inside_kernel_loop():
            return run_until_complete(self, future)
        if self is asyncio.get_running_loop() and asyncio.iscoroutine(future):
            return nested_run(future)
        with _loop_set_aside():
            return run_until_complete(self, future)

    asyncio.run = nested_run
    asyncio.BaseEventLoop.run_until_complete = nested_run_until_complete  # type: ignore[method-assign]
