"""Forks the kernel's process, and holds the supervisor's ends of its descriptors."""

from __future__ import annotations

import os
import signal
import socket
from typing import NamedTuple, NoReturn

from .config import Config
from .system import set_dumpable, volunteer_for_oom


class KernelProcess(NamedTuple):
    pid: int
    link: int  # frames, both ways
    acks: int  # answers to SYNC frames
    stdout: int
    stderr: int


def fork_kernel(config: Config, private: tuple[int, ...]) -> KernelProcess:
    """`private` are the descriptors that lead to the host, which the kernel must not have."""
    link, their_link = (end.detach() for end in socket.socketpair())
    (their_acks, acks), (stdout, their_stdout), (stderr, their_stderr) = (
        os.pipe() for _ in range(3)
    )
    pid = os.fork()
    if pid == 0:
        # The supervisor owns 1 and 2, so output survives C code that holds the GIL, and a crash.
        os.dup2(their_stdout, 1)
        os.dup2(their_stderr, 2)
        for fd in (*private, link, acks, stdout, stderr, their_stdout, their_stderr):
            os.close(fd)
        _become_kernel(config, their_link, their_acks)
    for fd in (their_link, their_acks, their_stdout, their_stderr):
        os.close(fd)
    for fd in (link, acks, stdout, stderr):
        os.set_blocking(fd, False)
    return KernelProcess(pid, link, acks, stdout, stderr)


def _become_kernel(config: Config, link: int, acks: int) -> NoReturn:
    try:
        os.setsid()
        set_dumpable(True)
        volunteer_for_oom(800)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        from . import worker

        worker.main(config, link, acks)
    except BaseException:
        import traceback

        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(1)
