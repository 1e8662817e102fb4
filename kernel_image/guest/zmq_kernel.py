"""An unmodified ipykernel application, reached over ZMQ as any Jupyter client reaches it.

This is slower than `direct_kernel`, and uses public interfaces only. A thread relays to the
supervisor.
"""

from __future__ import annotations

import os
import sys
import threading
import traceback
from typing import Any

import zmq
from ipykernel.kernelapp import IPKernelApp
from jupyter_client.blocking.client import BlockingKernelClient

from . import frames, messages
from .frames import Frame
from .link import Link
from .shell import SandboxKernel, configuration

_NO_REPLY = ("comm_open", "comm_msg", "comm_close")
_REPLY_WAIT_MS = 500


class _Relay:
    def __init__(self, link: Link, connection_file: str) -> None:
        self._link = link
        self._pipes = {"stdout": os.dup(1), "stderr": os.dup(2)}
        client = BlockingKernelClient(connection_file=connection_file)
        client.load_connection_file()
        client.context.setsockopt(zmq.RCVHWM, 0)
        self._client = client  # its context closes the sockets with it
        self._session = client.session
        self._shell = client.connect_shell(identity=b"relay")
        self._stdin = client.connect_stdin(identity=b"relay")
        self._iopub = client.connect_iopub()
        self._request = Frame(0, 0, {}, b"")
        self._message_id = ""

    def run(self) -> None:
        try:
            # A PUB socket drops what it sends before its subscriber has joined.
            while not self._iopub.poll(50):
                self._session.send(self._shell, "kernel_info_request", {})
            poller = zmq.Poller()
            for source in (self._link.fd, self._iopub, self._stdin):
                poller.register(source, zmq.POLLIN)
            while True:
                for source, _ in poller.poll():
                    if source == self._link.fd:
                        for frame in self._link.receive():
                            self._forward(frame)
                    else:
                        self._publish(self._receive(source))
        except BaseException:
            os.write(self._pipes["stderr"], traceback.format_exc().encode(errors="replace"))
            os._exit(1)

    def _receive(self, socket: Any) -> dict[str, Any]:
        message: dict[str, Any] | None = self._session.recv(socket, mode=0)[1]
        assert message
        return message

    def _forward(self, frame: Frame) -> None:
        if frame.kind == frames.INPUT:
            self._session.send(self._stdin, "input_reply", {"value": frame.body.decode()})
            return
        content, buffers = frames.split_buffers(frame)
        message = self._session.msg(
            frame.meta["type"], frames.load(content), metadata=frame.meta.get("metadata")
        )
        if name := frame.meta.get("header", {}).get("msg_id"):  # Output widgets go by the client's
            message["msg_id"] = message["header"]["msg_id"] = name
        self._request, self._message_id = frame, message["msg_id"]
        self._session.send(self._shell, message, buffers=list(buffers))

    def _is_current(self, message: dict[str, Any]) -> bool:
        return bool(message["parent_header"].get("msg_id") == self._message_id)

    def _publish(self, message: dict[str, Any]) -> None:
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            fd = self._pipes.get(content["name"], self._pipes["stdout"])
            if self._link.last_used != fd:
                self._link.switch_to(fd)
            with open(fd, "wb", closefd=False) as pipe:
                pipe.write(content["text"].encode(errors="replace"))
        elif kind == "status":
            if content["execution_state"] == "idle" and self._is_current(message):
                self._link.finish(self._request.id, self._reply())
        elif kind != "iopub_welcome" and (kind != "execute_input" or "echo" in self._request.meta):
            self._link.publish(kind, content, message["metadata"], message["buffers"])

    def _reply(self) -> dict[str, Any]:
        """The reply travels on another socket than `idle`, and an interrupt can swallow it."""
        while self._request.meta["type"] not in _NO_REPLY and self._shell.poll(_REPLY_WAIT_MS):
            message = self._receive(self._shell)
            if self._is_current(message):
                return dict(message["content"])
        return {}


def serve(link: Link) -> None:
    config = configuration()
    config.IPKernelApp.update(
        transport="ipc",
        ip="/tmp/.kernel",
        connection_file="/tmp/.kernel.json",
        kernel_class=SandboxKernel,
        capture_fd_output=False,  # the supervisor has 1 and 2
        log_level="ERROR",
    )
    with open(os.devnull, "w") as null:
        sys.__stdout__, stdout = null, sys.__stdout__  # type: ignore[misc]
        app = IPKernelApp.instance(config=config)
        app.initialize([])  # prints how to connect
        sys.__stdout__ = stdout  # type: ignore[misc]
    app.session.pack = messages.dump  # the default packer loses text with a lone surrogate
    app.kernel.shell.control = link.control
    relay = _Relay(link, app.abs_connection_file)
    threading.Thread(target=relay.run, name="kernelpool-relay", daemon=True).start()
    app.start()
