"""ipykernel with its handlers called directly: no ZMQ sockets, no threads between, no sleeps.

This is the one module that leans on ipykernel's internals. `worker.DIRECT_VERSIONS` lists the
versions that it was checked against.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import inspect
import itertools
import logging
import re
import sys
import threading
import traceback
import zlib
from collections import deque
from types import SimpleNamespace
from typing import Any

from ipykernel import compiler, ipkernel
from IPython.core.profiledir import ProfileDir
from jupyter_client.session import Session
from tornado.ioloop import IOLoop

from . import frames, streams
from .frames import Frame
from .link import Link
from .shell import SandboxKernel, configuration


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


class _DirectKernel(SandboxKernel):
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
        # After an exception has left the loop, this can be called twice for one arrival.
        arrived = self.session.link.receive(wait=False)
        self._requests.extend(frame for frame in arrived if frame.kind == frames.REQUEST)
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


# IPython's own syntax needs one of these: %magic, !shell, help?, or a line that starts with , ; /
_MAYBE_IPYTHON = re.compile(r"[%!?]|^\s*[,;/]", re.MULTILINE)
_PLAIN_TYPES = frozenset({bool, int, float, complex, str, bytes, list, tuple, dict, set})


def _skip_repeated_work(shell: Any) -> None:
    """IPython tokenizes a cell three times and compiles it three times. Most need one of each."""
    manager, hook = shell.input_transformer_manager, shell.displayhook
    default_transformers = list(manager.token_transformers)
    transform_tokens, has_semicolon = manager.do_token_transforms, hook.quiet
    should_run_async = shell.should_run_async

    def do_token_transforms(lines: list[str]) -> Any:
        is_default = manager.token_transformers == default_transformers
        is_python = is_default and not _MAYBE_IPYTHON.search("".join(lines))
        return lines if is_python else transform_tokens(lines)

    def quiet() -> Any:
        return ";" in "".join(shell.history_manager.input_hist_parsed[-1:]) and has_semicolon()

    def is_async(raw_cell: str, **options: Any) -> Any:
        cell = options.get("transformed_cell") or "await"
        return ("await" in cell or "async" in cell) and should_run_async(raw_cell, **options)

    transform, transformed = shell.transform_cell, dict[str, str]()

    def transform_cell(raw_cell: str) -> Any:
        """ipykernel asks for this, and straight afterwards IPython does."""
        if raw_cell in transformed:
            return transformed.pop(raw_cell)
        transformed.clear()
        cell = transformed[raw_cell] = transform(raw_cell)
        return cell

    shell.transform_cell = transform_cell
    shell.events.register("post_execute", lambda: transformed.clear())
    # A cell's file is named by a hash of its text, which ipykernel computes in a Python loop.
    vars(compiler)["murmur2_x86"] = lambda code, _: zlib.crc32(code.encode(errors="replace"))

    manager.do_token_transforms, hook.quiet = do_token_transforms, quiet
    shell.should_run_async = is_async

    accepts = vars(ipkernel)["_accepts_parameters"]
    remembered = functools.lru_cache(8)(accepts)
    vars(ipkernel)["_accepts_parameters"] = lambda method, names: remembered(method, tuple(names))


def _skip_idle_formatters(display: Any) -> None:
    """A built-in value has no rich form, so only a registered printer can add one."""
    format_fully = display.format

    def is_idle(formatter: Any, kind: type, value: object) -> bool:
        traits = formatter._trait_values  # noqa: SLF001  (the traits' descriptors are too slow)
        by_type = traits.get("type_printers")
        return (
            type(formatter).__module__ == "IPython.core.formatters"
            and (not by_type or by_type.keys().isdisjoint(kind.__mro__))
            and not traits.get("deferred_printers")
            and id(value) not in (traits.get("singleton_printers") or ())
        )

    def format(value: object, include: Any = None, exclude: Any = None) -> Any:
        kind = type(value)
        if kind in _PLAIN_TYPES and not include and not exclude:
            others = dict(display.formatters)
            plain = others.pop("text/plain", None)
            bundlers = (display.ipython_display_formatter, display.mimebundle_formatter)
            if plain and all(is_idle(f, kind, value) for f in (*others.values(), *bundlers)):
                text = plain(value)
                return ({} if text is None else {"text/plain": text}), {}
        return format_fully(value, include, exclude)

    display.format = format


def build(link: Link) -> _DirectKernel:
    streams.install(link)
    session = _DirectSession()
    session.link = link
    log = logging.Logger("ipykernel", logging.ERROR)
    profile = ProfileDir.create_profile_dir("/tmp/.ipython/profile_default")
    kernel: _DirectKernel = _DirectKernel.instance(
        config=configuration(), session=session, log=log, profile_dir=profile
    )
    kernel.shell.control = link.control
    kernel.shell.magics_manager.register_lazy("store", "storemagic")
    _skip_repeated_work(kernel.shell)
    _skip_idle_formatters(kernel.shell.display_formatter)
    sys.displayhook = kernel.shell.displayhook
    return kernel


def serve(kernel: _DirectKernel) -> None:
    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    kernel.start()
    loop.add_reader(kernel.session.link.fd, kernel.on_readable)
    serving = loop.create_task(kernel.serve())
    serving.add_done_callback(lambda _: loop.stop())
    while not serving.done():
        # Between cells, a task may stop the loop or call sys.exit(), and a signal's handler may
        # raise. None of that ends the kernel; a loop whose descriptors were closed does.
        try:
            loop.run_forever()
        except (KeyboardInterrupt, SystemExit):
            pass
        except Exception as error:
            if loop.is_closed() or getattr(error, "errno", None) in (errno.EBADF, errno.EINVAL):
                raise
            print(f"Between cells: {type(error).__name__}: {error}", file=sys.stderr)
    serving.result()
