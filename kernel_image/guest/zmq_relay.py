"""Relays between the supervisor and a kernel that is reached over ZMQ, as any client reaches it."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from typing import Any

import zmq
from jupyter_client.blocking.client import BlockingKernelClient

from . import frames
from .frames import Frame
from .link import Link
from .system import write_all

_NO_REPLY = ("comm_open", "comm_msg", "comm_close")
_REPLY_WAIT_MS = 500
_HELLO_WAIT_MS = 5000


class Relay:
    def __init__(self, link: Link, connection_file: str) -> None:
        self._link = link
        self._pipes = {"stdout": os.dup(1), "stderr": os.dup(2)}
        client = BlockingKernelClient(connection_file=connection_file)
        client.load_connection_file()
        client.context.setsockopt(zmq.RCVHWM, 0)
        client.context.setsockopt(zmq.RECONNECT_IVL, 20)  # the kernel may not be listening yet
        self._client = client  # its context closes the sockets with it
        self._session = client.session
        self._shell = client.connect_shell(identity=b"relay")
        self._stdin = client.connect_stdin(identity=b"relay")
        self._iopub = client.connect_iopub()
        self._request = Frame(0, 0, {}, b"")
        self._message_id = ""
        #: What to do when each of these can be read.
        self._sources: dict[Any, Callable[[], None]] = {
            link.fd: self._on_link,
            self._iopub: lambda: self._on_socket(self._iopub),
            self._stdin: lambda: self._on_socket(self._stdin),
        }

    def run(self) -> None:
        try:
            # A PUB socket drops what it sends before its subscriber has joined.
            while not self._iopub.poll(50):
                self._session.send(self._shell, "kernel_info_request", {})
                if self._shell.poll(_HELLO_WAIT_MS):  # or they would queue before the first cell
                    self._receive(self._shell)
            poller = zmq.Poller()
            for source in self._sources:
                poller.register(source, zmq.POLLIN)
            while True:
                for source, _ in poller.poll():
                    self._sources[source]()
        except BaseException:
            os.write(self._pipes["stderr"], traceback.format_exc().encode(errors="replace"))
            os._exit(1)

    def _on_link(self) -> None:
        for frame in self._link.receive():
            if frame.kind == frames.INPUT:
                self._session.send(self._stdin, "input_reply", {"value": frame.body.decode()})
            else:
                content, buffers = frames.split_buffers(frame)
                self._forward(frame, frames.load(content), buffers)

    def _on_socket(self, socket: Any) -> None:
        if socket.poll(0):  # a request from the same poll may have read what was there
            self._publish(self._receive(socket))

    def _receive(self, socket: Any) -> dict[str, Any]:
        message: dict[str, Any] | None = self._session.recv(socket, mode=0)[1]
        assert message
        return message

    def _forward(self, frame: Frame, content: dict[str, Any], buffers: list[bytes]) -> None:
        message = self._session.msg(
            frame.meta["type"], content, metadata=frame.meta.get("metadata")
        )
        if name := frame.meta.get("header", {}).get("msg_id"):  # Output widgets go by the client's
            message["msg_id"] = message["header"]["msg_id"] = name
        self._request, self._message_id = frame, message["msg_id"]
        self._session.send(self._shell, message, buffers=list(buffers))

    def _is_current(self, message: dict[str, Any]) -> bool:
        return bool((message["parent_header"] or {}).get("msg_id") == self._message_id)

    def _publish(self, message: dict[str, Any]) -> None:
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            fd = self._pipes.get(content["name"], self._pipes["stdout"])
            if self._link.last_used != fd:
                self._link.switch_to(fd)
            write_all(fd, content["text"].encode(errors="replace"))
        elif kind == "status":
            if content["execution_state"] == "idle" and self._is_current(message):
                self._finish(self._reply())
        elif kind != "iopub_welcome" and (kind != "execute_input" or "echo" in self._request.meta):
            self._link.publish(kind, content, message["metadata"], message["buffers"])

    def _finish(self, reply: dict[str, Any]) -> None:
        self._link.finish(self._request.id, reply)

    def _reply(self) -> dict[str, Any]:
        """The reply travels on another socket than `idle`, and an interrupt can swallow it."""
        while self._request.meta["type"] not in _NO_REPLY and self._shell.poll(_REPLY_WAIT_MS):
            message = self._receive(self._shell)
            if self._is_current(message):
                return dict(message["content"])
        return {}
