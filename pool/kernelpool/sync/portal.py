"""An event loop on a thread of its own, and the way into it from other threads."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from ..errors import Closed, check_process, pool_closed
from ..relay import OnOutput, Running, Start, begin
from ..result import Output

T = TypeVar("T")

# On Windows, Ctrl-C does not end a wait: it is raised once the wait is over.
_WAIT_SECONDS = 0.1 if sys.platform == "win32" else None


def documented_as(twin: type) -> Callable[[type[T]], type[T]]:
    """Gives a blocking class's methods the docstrings of its asyncio twin's."""

    def decorate(cls: type[T]) -> type[T]:
        for name, member in vars(cls).items():
            if not name.startswith("_") and not member.__doc__:
                member.__doc__ = (getattr(twin, name).__doc__ or "").replace("async with", "with")
        return cls

    return decorate


def _take(queue: SimpleQueue[T]) -> T:
    while True:
        try:
            return queue.get(timeout=_WAIT_SECONDS)
        except Empty:
            continue


class Portal:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._pid = os.getpid()
        self._lock = threading.RLock()  # a finalizer can run while it is held
        self._stopped = False
        self._thread = threading.Thread(target=self._serve, name="kernelpool", daemon=True)
        self._thread.start()

    @property
    def usable(self) -> bool:
        return not self._stopped and os.getpid() == self._pid

    def _serve(self) -> None:
        self._loop.run_forever()
        # The pool is closed by now, so the calls that slipped in before the stop end at once.
        while tasks := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(tasks))
        self._loop.run_until_complete(asyncio.sleep(0))
        self._loop.close()

    def post(self, function: Callable[..., object], *arguments: object) -> None:
        check_process(self._pid)
        with self._lock:
            if self._stopped:
                raise pool_closed()
            self._loop.call_soon_threadsafe(function, *arguments)

    def call(
        self,
        work: Callable[[], Coroutine[Any, Any, T]],
        undo: Callable[[T], object] | None = None,
    ) -> T:
        """Run a coroutine. Ctrl-C cancels it, or calls `undo` if it had already finished."""

        def start(_: object) -> Running[T]:
            task = self._loop.create_task(work())

            def abandon() -> None:
                if not task.cancel() and not task.cancelled() and not task.exception() and undo:
                    undo(task.result())

            return Running(task, abandon)

        return self.relay(start, None)

    def iterate(self, items: AsyncIterator[T]) -> Iterator[T]:
        """None of the items may be None."""

        async def advance() -> T | None:
            return await anext(items, None)

        while (item := self.call(advance)) is not None:
            yield item

    def relay(self, start: Start[T], on_output: OnOutput | None) -> T:
        """Start a call on the loop, and wait for it. `on_output` is called on this thread."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("A blocking call on the pool's own thread would never return.")
        events: SimpleQueue[Output | asyncio.Task[T] | Exception] = SimpleQueue()
        started: list[Running[T]] = []

        def on_loop() -> None:
            try:
                started.append(begin(start, on_output, events.put))
            except Exception as error:
                events.put(error)

        try:
            self.post(on_loop)
            while isinstance(event := _take(events), dict):
                assert on_output is not None
                on_output(event)
        except BaseException:
            with contextlib.suppress(Closed):
                self.post(lambda: [running.abandon() for running in started])
            raise
        if isinstance(event, Exception):
            raise event
        return event.result()

    def run_for_other_loop(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    def stop(self, last: Callable[[], Coroutine[Any, Any, None]], wait: bool = True) -> None:
        """Run `last`, end the loop, and wait for that. Any thread may call this, and again."""
        if os.getpid() != self._pid:
            return

        def finish() -> None:
            self._last = self._loop.create_task(last())
            self._last.add_done_callback(lambda _: self._loop.stop())

        with self._lock:
            if not self._stopped:
                self.post(finish)
                self._stopped = True
        if wait and threading.current_thread() is not self._thread:
            self._thread.join()
