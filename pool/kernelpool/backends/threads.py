"""Blocking calls that may never return."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def in_daemon_thread(function: Callable[[], T]) -> T:
    """Call `function` in a thread of its own, which is abandoned if the caller is cancelled.

    An executor's thread would be joined at exit, so a hung call would hang the interpreter.
    """
    outcome: Future[T] = Future()

    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(function())
            except BaseException as error:
                outcome.set_exception(error)

    context = contextvars.copy_context()
    try:
        threading.Thread(
            target=context.run, args=(work,), name="kernelpool-io", daemon=True
        ).start()
    except RuntimeError:  # the interpreter is exiting, and starts no more threads
        work()
    return await asyncio.wrap_future(outcome)
