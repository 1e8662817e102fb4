"""An event loop on a thread of its own, and the way into it from other threads."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import Any, TypeVar

from ..errors import Closed
from ..session.session import FORKED

T = TypeVar("T")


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
        if os.getpid() != self._pid:
            raise Closed(FORKED, "forked")
        with self._lock:
            if self._stopped:
                raise Closed("The pool was closed.", "pool_closed")
            self._loop.call_soon_threadsafe(function, *arguments)

    def call(
        self,
        work: Callable[[], Coroutine[Any, Any, T]],
        undo: Callable[[T], object] | None = None,
    ) -> T:
        """Run a coroutine. Ctrl-C cancels it, or calls `undo` if it had already finished."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("A blocking call on the pool's own thread would never return.")
        finished: SimpleQueue[asyncio.Task[T]] = SimpleQueue()
        started: list[asyncio.Task[T]] = []

        def start() -> None:
            started.append(self._loop.create_task(work()))
            started[0].add_done_callback(finished.put)

        def cancel() -> None:
            for task in started:
                if not task.cancel() and not task.cancelled() and not task.exception() and undo:
                    undo(task.result())

        try:
            self.post(start)
            task = finished.get()
        except BaseException:
            if self.usable:
                self.post(cancel)
            raise
        return task.result()

    def lend(self, work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
        """Run a coroutine here, for a task of another loop."""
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
