"""Starts a Jupyter kernel of any language, and stands in for it: this process ends as that does."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import tempfile
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import KernelManager

from . import environment, frames, languages
from .config import Config
from .frames import Frame
from .link import Link
from .zmq_relay import Relay


class _OneSpec(KernelSpecManager):
    spec: KernelSpec

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        return self.spec


class _KernelRelay(Relay):
    def __init__(self, link: Link, manager: KernelManager, spec: KernelSpec, signals: int) -> None:
        super().__init__(link, manager.connection_file)
        self._language = spec.language.lower()
        self._prelude: str = spec.metadata.get("kernelpool_prelude", "")
        self._flush: str | None = spec.metadata.get("kernelpool_flush")
        self._after: list[str] = []  # code that undoes the cell's environment variables
        self._manager = manager
        self._signals = signals
        self._sources[signals] = self._on_signals

    def _on_signals(self) -> None:
        """A handler runs between any two lines, so it is the loop that sends an interrupt."""
        if signal.SIGINT in os.read(self._signals, 1000):
            self._manager.interrupt_kernel()

    def _forward(self, frame: Frame, content: dict[str, Any], buffers: list[bytes]) -> None:
        if frame.meta["type"] == "kernelpool_request":  # the first, which asks if it is ready
            if self._prelude:
                self._run_silently(self._prelude)
            self._link.finish(frame.id, {"status": "ok"})
            return
        if env := content.get("kernelpool_env"):
            try:
                before, *self._after = languages.with_environment(self._language, env)
            except ValueError as error:
                failure = {"ename": "ValueError", "evalue": str(error), "traceback": []}
                self._link.finish(frame.id, {"status": "error"} | failure)
                return
            self._run_silently(before)
        content = {k: v for k, v in content.items() if not k.startswith("kernelpool_")}
        if frame.meta["type"] == "execute_request":
            content = {"store_history": not content.get("silent"), "user_expressions": {}} | content
        super()._forward(frame, content, buffers)

    def _run_silently(self, code: str, *awaited: str) -> None:
        """Until it is idle, and has sent these types of message. Other output goes on its way."""
        options = {"silent": True, "store_history": False, "allow_stdin": False}
        content = {"code": code, "user_expressions": {}, "stop_on_error": False} | options
        request = self._session.msg("execute_request", content)
        self._session.send(self._shell, request)
        missing = {"idle", *awaited}
        while missing:
            message = self._receive(self._iopub)
            kind = message["msg_type"]
            is_own = (message["parent_header"] or {}).get("msg_id") == request["msg_id"]
            if is_own and kind == "error":
                missing &= {"idle"}
            elif is_own and kind in ("status", *awaited):
                missing.discard(message["content"].get("execution_state", kind))
            elif kind not in ("status", "execute_input"):
                self._publish(message)

    def _publish(self, message: dict[str, Any]) -> None:
        # Deno publishes `undefined` as a result with no data.
        if message["msg_type"] != "execute_result" or message["content"].get("data"):
            super()._publish(message)

    def _finish(self, reply: dict[str, Any]) -> None:
        if self._flush and self._request.meta["type"] == "execute_request":
            self._run_silently(self._flush, languages.FLUSHED)
        while self._after:
            self._run_silently(self._after.pop())
        super()._finish(reply)


def _has_loopback() -> bool:
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname(), 1).close()
        return True
    return False


def _end_with(manager: KernelManager) -> None:
    process = manager.provisioner.process  # type: ignore[union-attr]

    def check(*_: object) -> None:
        if (status := process.poll()) is None:
            return
        if status < 0:
            with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
                signal.signal(-status, signal.SIG_DFL)
            signal.raise_signal(-status)
        os._exit(status)

    signal.signal(signal.SIGCHLD, check)
    check()


def serve(language: str, config: Config, fd: int, acks: int) -> None:
    """If the image lacks the language, the answer to each request lists those that it has."""
    sys.path[:] = [path for path in sys.path if path not in ("", config["workspace"])]
    os.environ.pop("MPLBACKEND", None)
    environment.prepare(config)
    for private in (fd, acks):
        os.set_inheritable(private, False)
    link = Link(config, fd, acks, socket.socket(socket.AF_UNIX))
    specs = _OneSpec()
    if not (spec := languages.find(language)):
        while True:
            for frame in link.receive():
                if frame.kind == frames.REQUEST:
                    link.finish(frame.id, {"status": "missing", "languages": languages.names()})
    specs.spec = spec
    folder = tempfile.mkdtemp(prefix=".kernel-", dir="/tmp")
    manager = KernelManager(kernel_spec_manager=specs, connection_file=f"{folder}/kernel.json")
    # Not every kernel can use Unix sockets. Loopback is the sandbox's own, where it has one.
    if spec.metadata.get("transport") == "ipc" or not _has_loopback():
        manager.transport, manager.ip = "ipc", f"{folder}/socket"
    manager.cache_ports = False
    signal.signal(signal.SIGINT, lambda *_: None)  # a child would inherit SIG_IGN
    signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    manager.start_kernel()
    _end_with(manager)
    _KernelRelay(link, manager, spec, signals).run()
