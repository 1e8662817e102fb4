"""The supervisor's side of a checkpoint: a socket between the host's calls and the kernel."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
from collections import deque

from . import frames
from .frames import Frame


class CheckpointChannel:
    """The host pulls a checkpoint's bytes from it, or pushes those of a restore into it.

    A call is answered when the socket is ready for it, which is the back-pressure.
    """

    def __init__(self, control: socket.socket, tag: int) -> None:
        self.tag = tag
        self.writer = 0  # the fork that holds the checkpoint, until it has written all
        self._control = control
        self._calls: deque[Frame] = deque()
        self._buffer = bytearray()
        self._sent = 0
        self._asked = False
        self._complete = False
        self.ended = False
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(False)
        with theirs, contextlib.suppress(OSError):
            socket.send_fds(control, [b"%d" % tag], [theirs.fileno()])

    @property
    def events(self) -> int:
        """What to poll the socket for."""
        if not self._calls:
            return 0
        return select.POLLIN if self._calls[0].meta["op"] == "pull" else select.POLLOUT

    def read_status(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            while news := self._control.recv(64):
                word, tag, pid = news.split()
                if int(tag) == self.tag and not self._complete:
                    self.writer, self._complete = max(int(pid), 0), word == b"done"

    def writer_was_killed(self) -> bool:
        """Whether the fork has gone before it was done, allowing time for a large one to exit."""
        hang_up = select.poll()
        hang_up.register(self.socket, select.POLLHUP)
        gone = self.writer and hang_up.poll(1000)
        self.read_status()
        return bool(gone and self.writer)

    def add(self, call: Frame) -> None:
        self._calls.append(call)
        if call.meta["op"] == "pull" and not self._asked:
            self._asked = True
            with contextlib.suppress(OSError):
                self.socket.send(b"!")

    def step(self) -> bytes:
        """Move what can be moved without waiting. Returns the answers that are now due."""
        answers = []
        try:
            while self._calls:
                call = self._calls[0]
                answers.append(self._pull(call) if call.meta["op"] == "pull" else self._push(call))
                self._calls.popleft()
        except BlockingIOError:
            pass
        except OSError:
            self.ended = True
            answers += [refusal(call, "failed") for call in self._calls]
            self._calls.clear()
        return b"".join(answers)

    def _pull(self, call: Frame) -> bytes:
        while len(self._buffer) < frames.CHUNK:
            if not (data := self.socket.recv(frames.CHUNK - len(self._buffer))):
                self.read_status()
                if not self._complete:
                    raise ConnectionError
                break
            self._buffer += data
        body, self._buffer = bytes(self._buffer), bytearray()
        return frames.encode(frames.RETURN, call.id, body=body)

    def _push(self, call: Frame) -> bytes:
        while self._sent < len(call.body):
            self._sent += self.socket.send(memoryview(call.body)[self._sent :])
        if not call.body:
            self.socket.shutdown(socket.SHUT_WR)
        self._sent = 0
        return frames.encode(frames.RETURN, call.id)

    def close(self, why: str) -> bytes:
        self.read_status()
        if self.writer:
            with contextlib.suppress(OSError):
                os.kill(self.writer, signal.SIGKILL)
        self.socket.close()
        return b"".join(refusal(call, why) for call in self._calls)


def refusal(call: Frame, why: str) -> bytes:
    return frames.encode(frames.RETURN, call.id, {"refused": why})
