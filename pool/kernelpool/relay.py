"""Hands a running call's outputs to the caller's callback, however slow that is."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from .config import check_callback
from .result import Output

T = TypeVar("T")

OnOutput = Callable[[Output], object]  # the caller's
OutputSink = Callable[[Output], None]  # called on the loop; it neither blocks nor raises


@dataclass(frozen=True)
class Running(Generic[T]):
    """A call that has begun. `abandon` is for a caller who will not read its result."""

    task: asyncio.Task[T]
    abandon: Callable[[], object]

    @classmethod
    def of(cls, work: Coroutine[Any, Any, T]) -> Running[T]:
        task = asyncio.get_running_loop().create_task(work)
        return cls(task, task.cancel)

    async def result(self) -> T:
        try:
            return await asyncio.shield(self.task)
        except BaseException:
            self.abandon()
            raise


Start = Callable[[OutputSink | None], Running[T]]


def begin(start: Start[T], on_output: object, put: Callable[[Any], None]) -> Running[T]:
    """Start the call. `put` gets its outputs, if they are wanted, and then its finished task.

    They wait in the caller's queue, bounded by the caps, so a slow callback delays no deadline.
    """
    check_callback(on_output)
    running = start(None if on_output is None else put)
    running.task.add_done_callback(put)
    return running


async def relay(start: Start[T], on_output: OnOutput | None) -> T:
    """For a coroutine. `Portal.relay` is the same for another thread."""
    events: asyncio.Queue[Output | asyncio.Task[T]] = asyncio.Queue()
    running = begin(start, on_output, events.put_nowait)
    try:
        while isinstance(event := await events.get(), dict):
            if on_output is not None and inspect.isawaitable(pending := on_output(event)):
                await pending
        return event.result()
    except BaseException:
        running.abandon()
        raise
