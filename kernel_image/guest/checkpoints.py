"""The kernel's side of a checkpoint: a fork writes the variables while the kernel goes on.

A fork cannot change the kernel's state or hang it, and can be killed when memory gets short.
"""

from __future__ import annotations

import contextlib
import gc
import os
import random
import signal
import socket
import sys
import warnings
from typing import Any, NoReturn

from . import checkpoint_writer, revive
from .system import volunteer_for_oom

_children: set[int] = set()


def _channel(shell: Any, tag: int) -> socket.socket:
    """The socket that the supervisor made for this request. Older ones may lie ahead of it."""
    while True:
        message, fds, _, _ = socket.recv_fds(shell.control, 32, 1, socket.MSG_CMSG_CLOEXEC)
        channel = socket.socket(fileno=fds[0])
        if int(message) == tag:
            channel.setblocking(True)
            return channel
        channel.close()


def _has_ended(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] != 0
    except ChildProcessError:
        return True


def checkpoint(shell: Any, tag: int) -> dict[str, Any]:
    _children.difference_update([pid for pid in _children if _has_ended(pid)])
    with _channel(shell, tag) as channel:
        random_state = random.getstate()
        with warnings.catch_warnings(record=True):  # Python 3.12 warns of forking with threads
            pid = os.fork()
            if pid == 0:
                _hold(shell, channel, tag, random_state)
        _children.add(pid)
        shell.control.send(b"pid %d %d" % (tag, pid))
    return {}


def _hold(shell: Any, channel: socket.socket, tag: int, random_state: Any) -> NoReturn:
    try:
        gc.disable()  # a collection would touch, and so copy, every page
        os.setsid()
        # Linux then kills us first, unless the kernel has outgrown us by a tenth of the limit.
        volunteer_for_oom(100)
        signal.set_wakeup_fd(-1)
        # Our copies would keep the next cell's pipes open, its ports bound and its files locked.
        null = os.open(os.devnull, os.O_RDWR)
        for fd in map(int, os.listdir("/proc/self/fd")):
            if fd not in (null, channel.fileno(), shell.control.fileno()):
                os.dup2(null, fd)
        checkpoint_writer.serve(shell, channel, tag, random_state)
    finally:
        os._exit(0)


def restore(shell: Any, tag: int) -> dict[str, Any]:
    with (
        _channel(shell, tag) as channel,
        channel.makefile("rb") as source,
        open(os.devnull, "w") as null,
        contextlib.redirect_stdout(null),
        contextlib.redirect_stderr(null),
    ):
        lost = revive.load(shell, source)
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        with contextlib.suppress(Exception):
            pyplot.figure()  # until one has loaded the backend, a figure is shown as text
        pyplot.close("all")  # or the next cell would show every figure that a variable holds
    return {"lost": lost[:1000]}
