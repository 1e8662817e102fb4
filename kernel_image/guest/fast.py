"""ipykernel with its handlers called directly: no ZMQ sockets, no threads between, no sleeps.

This is the one module that leans on ipykernel's internals. `worker.FAST_VERSIONS` lists the
versions that it was checked against.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import itertools
import logging
import sys
import threading
import traceback
from collections import deque
from types import SimpleNamespace
from typing import Any

from IPython.core.profiledir import ProfileDir
from jupyter_client.session import Session
from tornado.ioloop import IOLoop

from . import frames, streams
from .frames import Frame
from .link import Link
from .shell import Kernel, configuration


class _DirectSession(Session):
    """Sends on the link what the kernel believes it sends on its sockets."""

    link: Link
    reply: dict[str, Any] | None = None
    echo = False
    _ids = itertools.count()

    def msg_header(self, msg_type: str) -> dict[str, Any]:
        return {"msg_id": str(next(self._ids)), "msg_type": msg_type}

    def send(
        self,
        stream: Any,
        msg_or_type: Any,
        content: Any = None,
        parent: Any = None,
        ident: Any = None,
        buffers: Any = None,
        track: bool = False,
        header: Any = None,
        metadata: Any = None,
    ) -> dict[str, Any]:
        message: dict[str, Any] = msg_or_type
        if isinstance(msg_or_type, str):
            header = {"msg_type": msg_or_type}
            message = {"header": header, "content": content or {}, "metadata": metadata}
        kind = message["header"]["msg_type"]
        if kind.endswith("_reply"):
            self.reply = message["content"]
        elif kind != "status" and (self.echo or kind != "execute_input"):
            buffers = buffers or message.get("buffers") or []
            self.link.publish(kind, message["content"], message["metadata"] or {}, buffers)
        return message


class _DirectKernel(Kernel):
    session: _DirectSession

    def start(self) -> None:
        self.io_loop = IOLoop.current()
        self._execute_sleep = 0  # it gives the IOPub thread time, and there is none
        # ipykernel 7 asks this which thread may handle SIGINT.
        self.shell_channel_thread = SimpleNamespace(parent_thread=threading.main_thread())
        self._requests: deque[Frame] = deque()
        self._arrived = asyncio.Event()

    @property
    def _supports_kernel_subshells(self) -> bool:
        return False

    def _abort_queues(self, *args: Any) -> None:
        """The host sends one request at a time, so none waits behind an error."""

    def _input_request(self, prompt: str, ident: Any, parent: Any, password: bool = False) -> str:
        self.session.send(None, "input_request", {"prompt": prompt, "password": password})
        while True:
            for frame in self.session.link.receive():
                if frame.kind == frames.INPUT:
                    if frame.body == b"\x04":
                        raise EOFError
                    return frame.body.decode()

    def on_readable(self) -> None:
        self._requests.extend(f for f in self.session.link.receive() if f.kind == frames.REQUEST)
        self._arrived.set()

    async def serve(self) -> None:
        # One task runs every cell, so context variables (decimal's, numpy's) last across cells.
        link = self.session.link
        while True:
            with contextlib.suppress(asyncio.CancelledError):  # a cell cancelled every task
                while not self._requests:
                    self._arrived.clear()
                    await self._arrived.wait()
                request = self._requests.popleft()
                link.last_used = None
                link.finish(request.id, await self._handle(request))

    async def _handle(self, request: Frame) -> dict[str, Any]:
        content, buffers = frames.split_buffers(request)
        kind = request.meta["type"]
        header = request.meta.get("header") or {"msg_id": str(request.id), "msg_type": kind}
        message = {
            "header": header,
            "msg_id": header["msg_id"],
            "msg_type": kind,
            "parent_header": {},
            "metadata": request.meta.get("metadata", {}),
            "content": frames.load(content),
            "buffers": [memoryview(buffer) for buffer in buffers],
        }
        self.session.reply, self.session.echo = None, request.meta.get("echo", False)
        try:
            try:
                self.set_parent([], message, channel="shell")
                self.pre_handler_hook()
                handler = self.shell_handlers.get(kind)
                if handler and inspect.isawaitable(pending := handler(None, [], message)):
                    await pending
            finally:
                self.post_handler_hook()
        except BaseException as error:
            # An interrupt between the cell's code and its reply, or a cell that broke the shell.
            lines = traceback.format_exception_only(error)
            failure = {"ename": type(error).__name__, "evalue": str(error), "traceback": lines}
            return self.session.reply or {"status": "error"} | failure
        return self.session.reply or {}


def serve(link: Link) -> None:
    streams.install(link)
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    session = _DirectSession()
    session.link = link
    log = logging.Logger("ipykernel", logging.ERROR)
    profile = ProfileDir.create_profile_dir("/tmp/.ipython/profile_default")
    kernel = _DirectKernel.instance(
        config=configuration(), session=session, log=log, profile_dir=profile
    )
    kernel.start()
    sys.displayhook = kernel.shell.displayhook
    loop.add_reader(link.fd, kernel.on_readable)
    serving = loop.create_task(kernel.serve())
    while not serving.done():
        # A background task may stop the loop, or call sys.exit(); neither ends the kernel.
        with contextlib.suppress(KeyboardInterrupt, SystemExit):
            serving.add_done_callback(lambda _: loop.stop())
            loop.run_forever()
    serving.result()
