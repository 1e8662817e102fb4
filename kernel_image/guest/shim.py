"""The parent of one command or further kernel: a fork of the supervisor that adopts its orphans.

So whatever the command starts stays among the shim's descendants, even after `setsid` or a double
fork, and can be found and killed. The shim reports the pid, and later the exit status, on a pipe.
"""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import socket
import sys
from typing import Any, NamedTuple, NoReturn

from . import environment, frames
from .config import Config
from .process import Launcher, become_kernel, keep_descendants, kill_descendants
from .system import set_dumpable, volunteer_for_oom

# The OOM killer takes these before the main kernel, whose variables are the most that can be lost.
OOM_POINTS = 1000


class Shim(NamedTuple):
    pid: int
    status: int
    stdout: int
    stderr: int
    inputs: list[int]  # a kernel's link and acks, or a command's stdin if it has one


def start(order: dict[str, Any], config: Config, launcher: Launcher) -> Shim:
    """`order` has `cwd` and `env`, and a kernel's `language` or a `command` and its `stdin`."""
    pairs: list[tuple[int, int]] = []  # our end, and its
    try:
        pairs.extend(os.pipe() for _ in range(3))
        if "language" in order:
            link, their_link = (end.detach() for end in socket.socketpair())
            pairs.append((link, their_link))
        if "language" in order or order["stdin"]:
            pairs.append(os.pipe()[::-1])
        if (pid := launcher.fork()) == 0:
            _become_shim(order, config, launcher, [theirs for _, theirs in pairs])
    except OSError:
        for ours, _ in pairs:
            os.close(ours)
        raise
    finally:
        for _, theirs in pairs:
            os.close(theirs)
    for ours, _ in pairs:
        os.set_blocking(ours, False)
    status, stdout, stderr, *inputs = (ours for ours, _ in pairs)
    return Shim(pid, status, stdout, stderr, inputs)


def _become_shim(
    order: dict[str, Any], config: Config, launcher: Launcher, descriptors: list[int]
) -> NoReturn:
    try:
        status, stdout, stderr, *inputs = descriptors
        _leave_supervisor(stdout, stderr, keep=[status, *inputs])
        try:
            os.chdir(order["cwd"])
            if "language" in order:
                pid = _start_kernel(order, config, launcher, status, *inputs)
            else:
                pid = _start_command(order, config, inputs)
        except OSError as error:
            os.write(status, frames.encode(frames.OPEN, meta={"errno": error.errno}))
            raise
        except _CannotRun as failure:
            pid, code = os.getpid(), failure.args[0]
            os.write(status, frames.encode(frames.OPEN, meta={"pid": pid}))
        else:
            set_dumpable(False)
            for fd in (0, 1, 2, *inputs):
                os.close(fd)
            os.write(status, frames.encode(frames.OPEN, meta={"pid": pid}))
            while (ended := os.wait())[0] != pid:
                pass
            code = os.waitstatus_to_exitcode(ended[1])
        if "language" in order:  # a command may leave a server behind, and a kernel may not
            kill_descendants(os.getpid())
        os.write(status, frames.encode(frames.DIED, meta={"status": code}))
    finally:
        os._exit(1)


def _leave_supervisor(stdout: int, stderr: int, keep: list[int]) -> None:
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
    for fd in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, *keep}:
        with contextlib.suppress(OSError):  # the listing's own is closed already
            os.close(fd)
    set_dumpable(True)  # only now: nothing that leads to the host is left
    os.setsid()
    keep_descendants()


class _CannotRun(Exception):
    """With the exit code that a shell would give."""


def _start_command(order: dict[str, Any], config: Config, inputs: list[int]) -> int:
    for stdin in inputs:
        os.dup2(stdin, 0)
    os.environ.pop("MPLBACKEND", None)  # the kernel's, in a copy of a snapshot
    environment.prepare(config)
    os.environ.update(order["env"])
    if "PWD" not in os.environ or os.path.realpath(os.environ["PWD"]) != os.getcwd():
        os.environ["PWD"] = order["cwd"]
    if isinstance(argv := order["command"], str):
        argv = ["/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh", "-c", argv]
    score = volunteer_for_oom(OOM_POINTS)
    try:
        # SIGXFSZ stays ignored, so that a write to a full workspace fails with an error.
        ignored = (signal.SIGPIPE, signal.SIGINT)
        return os.posix_spawnp(argv[0], argv, os.environ, setpgroup=0, setsigdef=ignored)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.ENOMEM, errno.E2BIG):
            raise
        missing = error.errno == errno.ENOENT
        why = "command not found" if missing and "/" not in argv[0] else error.strerror
        os.write(2, os.fsencode(f"{argv[0][:1000]}: {why}\n"))
        raise _CannotRun(127 if missing else 126) from None
    finally:
        volunteer_for_oom(-score)


def _start_kernel(
    order: dict[str, Any], config: Config, launcher: Launcher, status: int, link: int, acks: int
) -> int:
    def run() -> None:
        if order["language"] == "python":
            launcher.run(config, link, acks, socket.socket(socket.AF_UNIX))
            return
        sys.stdout = sys.stderr
        from . import jupyter_kernel

        jupyter_kernel.serve(order["language"], config, link, acks)

    if (pid := launcher.fork()) == 0:
        os.close(status)
        volunteer_for_oom(OOM_POINTS)
        become_kernel(run)
    return pid
