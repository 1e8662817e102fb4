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

EVICT = (
    signal.SIGUSR1
)  # ends the process that is writing a checkpoint, but not the one that holds it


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
        self.writing = False
        # How the last attempt failed, until the guard has seen it. See `checkpoint_writer.serve`.
        self.setback = ""
        self.kills = 0  # of attempts, by the OOM killer
        self._restarted = False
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
                word, tag, number = news.decode().split()
                if int(tag) != self.tag or self._complete:
                    continue
                if word in ("pid", "done"):
                    self.writer, self._complete = max(int(number), 0), word == "done"
                else:
                    self.setback, self.writing = word, False
                    self.kills += number == "1"

    def wait_for_victim(self) -> None:
        """After an OOM kill, count it if it was ours, allowing time for a large fork to exit."""
        news = select.poll()
        news.register(self.socket, select.POLLHUP)
        news.register(self._control, select.POLLIN)
        events = dict(news.poll(1000))
        self.read_status()
        if self.socket.fileno() in events and self.writer:
            self.setback, self.kills = "memory", self.kills + 1

    def kill(self, number: int) -> None:
        """The fork leads a process group, but not from its first moment."""
        for send in (os.killpg, os.kill) if self.writer else ():
            with contextlib.suppress(OSError):
                send(self.writer, number)

    def restart(self) -> None:
        """Discard what the last attempt wrote, and have the host do the same."""
        with contextlib.suppress(OSError):
            while self.socket.recv(frames.CHUNK):
                pass
        self._buffer.clear()
        self.setback, self._restarted = "", True
        self._ask()

    def _ask(self) -> None:
        self.writing = True
        with contextlib.suppress(OSError):
            self.socket.send(b"!")

    def add(self, call: Frame) -> None:
        self._calls.append(call)
        if call.meta["op"] == "pull" and not self.writing and not self.setback:
            self._ask()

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
        meta, self._restarted = {"restarted": True} if self._restarted else None, False
        return frames.encode(frames.RETURN, call.id, meta, body)

    def _push(self, call: Frame) -> bytes:
        while self._sent < len(call.body):
            self._sent += self.socket.send(memoryview(call.body)[self._sent :])
        if not call.body:
            self.socket.shutdown(socket.SHUT_WR)
        self._sent = 0
        return frames.encode(frames.RETURN, call.id)

    def close(self, why: str) -> bytes:
        self.read_status()
        self.kill(signal.SIGKILL)
        self.socket.close()
        return b"".join(refusal(call, why) for call in self._calls)


def refusal(call: Frame, why: str) -> bytes:
    return frames.encode(frames.RETURN, call.id, {"refused": why})
