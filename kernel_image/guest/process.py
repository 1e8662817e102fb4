"""Forks the kernel's process, and kills it."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import socket
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from .config import Config
from .system import adopt_orphans, set_dumpable, volunteer_for_oom

_MARK = 2**60


class KernelProcess(NamedTuple):
    pid: int
    link: int  # frames, both ways
    acks: int  # answers to SYNC frames
    stdout: int
    stderr: int
    control: socket.socket  # carries each checkpoint's socket


def _boot_and_serve(config: Config, link: int, acks: int, control: socket.socket) -> None:
    from . import worker

    worker.boot(config, link, acks, control).serve()


class Launcher(NamedTuple):
    """How a kernel comes to run. A copy of a snapshot has one that is booted already."""

    fork: Callable[[], int] = os.fork
    run: Callable[[Config, int, int, socket.socket], None] = _boot_and_serve


def fork_kernel(config: Config, private: tuple[int, ...], launcher: Launcher) -> KernelProcess:
    """`private` are the descriptors that lead to the host, which the kernel must not have."""
    link, their_link = (end.detach() for end in socket.socketpair())
    (their_acks, acks), (stdout, their_stdout), (stderr, their_stderr) = (
        os.pipe() for _ in range(3)
    )
    control, their_control = socket.socketpair(type=socket.SOCK_SEQPACKET)
    pid = launcher.fork()
    if pid == 0:
        # The supervisor owns 1 and 2, so output survives C code that holds the GIL, and a crash.
        os.dup2(their_stdout, 1)
        os.dup2(their_stderr, 2)
        for fd in (*private, link, acks, stdout, stderr, their_stdout, their_stderr):
            os.close(fd)
        control.close()
        become_kernel(lambda: launcher.run(config, their_link, their_acks, their_control))
    their_control.close()
    control.setblocking(False)
    for fd in (their_link, their_acks, their_stdout, their_stderr):
        os.close(fd)
    for fd in (link, acks, stdout, stderr):
        os.set_blocking(fd, False)
    return KernelProcess(pid, link, acks, stdout, stderr, control)


def become_kernel(run: Callable[[], None]) -> NoReturn:
    try:
        os.setsid()
        set_dumpable(True)
        volunteer_for_oom(200)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        run()
    except BaseException:
        import traceback

        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(1)


def kill_all(but: int) -> None:
    """Kill every process that the kernel started, except the process group `but`, or for 0 none."""
    _signal(-1, signal.SIGSTOP)  # stopped, nothing can fork
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        _signal(pid, signal.SIGCONT if pid == but or _is_spared(pid, but) else signal.SIGKILL)


def keep_descendants() -> None:
    """Have `descendants` find all that this process starts, whatever becomes of their parents.

    An older gVisor has no way to adopt orphans. There they inherit a mark: this pid, within a
    limit that nothing enforces.
    """
    if not adopt_orphans():
        resource.setrlimit(resource.RLIMIT_RSS, (_MARK + os.getpid(), resource.RLIM_INFINITY))


def _parent(pid: int) -> int:
    with contextlib.suppress(OSError):
        marked = resource.prlimit(pid, resource.RLIMIT_RSS)[0] - _MARK
        if 0 < marked < 2**31 and marked != pid:
            return marked
    return _family(pid)[0]


def descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        children.setdefault(_parent(pid), []).append(pid)
    found = children.pop(ancestor, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def kill_descendants(ancestor: int) -> None:
    """Of one that keeps them. A process that has been sent SIGKILL completes no fork."""
    killed: set[int] = set()
    calm = 0
    while calm < 2:  # a scan can miss a process whose parent ends meanwhile
        found = {*descendants(ancestor)} - killed
        for pid in sorted(found):
            _signal(pid, signal.SIGKILL)
        killed |= found
        calm = 0 if found else calm + 1


def _family(pid: int) -> tuple[int, int]:
    """Its parent and its process group, or -1 for each if it has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            parent, group = map(int, stat.read().rpartition(b")")[2].split()[1:3])
        return parent, group
    except (OSError, ValueError):
        return -1, -1


def _is_spared(pid: int, group: int) -> bool:
    """So is PID 1, and a process that an exec put here, on which a pod's stream may depend."""
    parent, its_group = _family(pid)
    return parent == 0 or its_group == group != 0


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)
