"""A blocking wrapper of the executor, for commands that run cells from the main thread."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from queue import SimpleQueue

from ..kernel import Message
from ..kernel.transcript import Transcript
from ..result import Result
from ..sync import Session
from ..sync.session import local_session
from .executor import Executor
from .kernelspec import INPUT_SECONDS
from .sanitize import Content

END_OF_INPUT = "\x04"  # ipykernel raises EOFError for this answer

_Events = SimpleQueue[Message | asyncio.Task[tuple[Result, Content]]]
_HINT_SECONDS = 2.0
_HINT = "\n[kernelpool] The cell has not stopped. Press Ctrl-C again to kill it.\n"


class Driver:
    def __init__(self, session: Session) -> None:
        local, self._portal = local_session(session)
        self._executor = Executor(local, INPUT_SECONDS)
        self.interrupted = False  # Ctrl-C came during the last cell

    @property
    def count(self) -> int:
        return self._executor.count

    def kernel_info(self) -> Content:
        self._portal.call(self._executor.fetch_info)
        return self._executor.info

    def ask(self, kind: str, **content: object) -> Content:
        request = Message(f"{kind}_request", content)
        return self._portal.call(lambda: self._executor.perform(request, lambda _: None))

    def execute(
        self, code: str, transcript: Transcript, read: Callable[[Content], str] | None = None
    ) -> Result:
        """Outputs and `read` come on this thread. Ctrl-C interrupts, and a second one kills."""
        executor, post = self._executor, self._portal.post
        events: _Events = SimpleQueue()  # bounded by the caps on one cell's output

        def start() -> None:
            work = executor.execute({"code": code, "allow_stdin": bool(read)}, events.put)
            self._running = asyncio.get_running_loop().create_task(work)
            self._running.add_done_callback(events.put)

        self.interrupted = False
        post(start)
        while True:
            try:
                event = events.get()
                if not isinstance(event, Message):
                    result, reply = event.result()
                    transcript.add_reply(reply)
                    return result
                if event.type == "stream":
                    transcript.add_text(event.content["name"], event.content["text"])
                elif event.type != "input_request":
                    transcript.add_message(event.type, event.content)
                elif read:
                    post(executor.answer, read(event.content))
            except KeyboardInterrupt:
                post(self._stop, events, self.interrupted)
                self.interrupted = True

    def _stop(self, events: _Events, again: bool) -> None:
        loop = asyncio.get_running_loop()
        if self._running.done():
            events.put(self._running)  # Ctrl-C may have come just as it was taken off the queue
        elif again:
            self._executor.halt()
        else:
            loop.call_soon(self._executor.interrupt)  # once the task has taken its first step
            hint = Message("stream", {"name": "stderr", "text": _HINT})
            loop.call_later(_HINT_SECONDS, events.put, hint)
