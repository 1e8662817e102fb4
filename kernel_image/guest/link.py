"""The kernel's end of its socket to the supervisor."""

from __future__ import annotations

import os
import select
import signal
import socket
import threading
from typing import Any

from . import frames, messages
from .config import Config
from .frames import Frame
from .system import write_all

_ATOMIC = 16384  # a write this small is sent whole or not at all
_ALL_SIGNALS = signal.valid_signals()


class Link:
    def __init__(self, config: Config, fd: int, acks: int, control: socket.socket) -> None:
        self.control = control
        self.fd = fd
        self.forked = False
        self._acks = acks
        self._config = config
        self._decoder = frames.Decoder(config["max_body"])
        self._lock = threading.RLock()  # a signal handler or a __del__ may print
        self._readable = select.poll()
        self._readable.register(fd, select.POLLIN)
        self._syncs = 0
        self._held = b""
        #: The descriptor that output last went to, or None if the supervisor has seen it all.
        self.last_used: int | None = None
        os.register_at_fork(after_in_child=self._disown)

    def _disown(self) -> None:
        if not self.forked:
            self.forked = True
            os.close(self.fd)
            os.close(self._acks)

    def receive(self, wait: bool = True) -> list[Frame]:
        if not wait and not self._readable.poll(0):
            return []
        data = os.read(self.fd, 65536)
        if not data:
            os._exit(0)
        return self._decoder.feed(data)

    def send(self, data: bytes) -> None:
        with self._lock:
            self.last_used = self.fd
            data, self._held = self._held + data, b""
            if len(data) <= _ATOMIC:
                os.write(self.fd, data)
                return
            # An exception from a signal handler, half way through, would wreck the stream.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
            try:
                signal.pthread_sigmask(signal.SIG_BLOCK, _ALL_SIGNALS)
                write_all(self.fd, data)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def switch_to(self, fd: int) -> None:
        """Wait until the supervisor has read all output so far, so that what follows is later."""
        if self.last_used is not None and not self.forked:
            with self._lock:
                self._syncs = sync = (self._syncs + 1) % 2**32
                self.send(frames.encode(frames.SYNC, sync))
                while self._syncs == sync:  # else a nested call has waited for us
                    ack = os.read(self._acks, 4)
                    if not ack or int.from_bytes(ack, "big") == sync:
                        break
        self.last_used = fd

    def publish(
        self, kind: str, content: dict[str, Any], metadata: dict[str, Any], buffers: list[Any]
    ) -> None:
        if self.forked:  # all that a forked worker shares with the supervisor is its pipes
            if text := content.get("data", {}).get("text/plain"):
                print(text)
            return
        frame = messages.pack(self._config, kind, content, metadata, buffers)
        with self._lock:
            if kind == "execute_result" and not self._held:
                # The reply is next, and one write wakes the supervisor once.
                self._held, self.last_used = frame, self.fd
            else:
                self.send(frame)

    def finish(self, request: int, reply: dict[str, Any]) -> None:
        if self.forked:
            os._exit(0)  # a bare os.fork() in the cell: there is one kernel only
        self.send(
            frames.encode(frames.DONE, request, body=messages.pack_reply(self._config, reply))
        )
