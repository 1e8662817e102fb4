"""A program that forks a shim for each sandbox of one pool.

A shim makes one sandbox, waits for its end or its owner's, and removes every trace. It does a
daemon's job. It runs in a session of its own, so it outlives `kill -9` of the owner. A fork costs
far less time and memory than a new interpreter, and this imports nothing of kernelpool.

The first process, the fork server, has a socket as its stdin and exits when that ends. Each message
there is a name for `ps` with four descriptors: the shim's stdin and stdout, and the sandbox's,
whose bytes never pass here. The shim's lead to the owner, and carry lines of JSON.

    owner                              shim
                                  <-   {"pid": its own}
    the plan                      ->   {"error": text or null}, once the sandbox is created
    a command for the runtime     ->   {"error": text or null}
    null, or the end of input     ->   {"ending": ...}, also unasked when the sandbox exits

A plan with no "config" names the folder of a shim that was killed, and asks for its removal.
"""

from __future__ import annotations

import ctypes
import fcntl
import gc
import json
import os
import select
import signal
import socket
import time

TYPE_CHECKING = False  # importing typing would take longer than all the rest
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

COMMAND_SECONDS = 60
PLAN = "plan.json"

_OWNER, _TO_OWNER = 0, 1
_STDERR_TAIL = 8 * 1024
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_MNT_DETACH = 2
_MS_NOSUID_NODEV = ctypes.c_ulong(2 | 4)
_MS_REC_SLAVE = ctypes.c_ulong(0x4000 | 0x80000)
_CLONE_NEWNS = 0x20000
_libc = ctypes.CDLL(None, use_errno=True)


def fork_shims() -> None:
    # A service manager signals every process, while the owner may still be saving sessions.
    for ignored in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(ignored, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Linux reaps the shims
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    owner, prctl = socket.socket(fileno=_OWNER), _libc.prctl
    gc.freeze()  # a collection in a shim would copy every page that it shares
    while True:
        name, descriptors, *_ = socket.recv_fds(owner, 64, 4)
        if not name:
            return
        try:
            if not os.fork():
                try:
                    os.setsid()
                    prctl(_PR_SET_NAME, name, 0, 0, 0)
                    # The runtime exits once it has made the sandbox, whose exit code comes to us.
                    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
                    for number in (_OWNER, _TO_OWNER):
                        os.dup2(descriptors[number], number)
                        os.close(descriptors[number])
                    Shim(descriptors[2:]).serve()
                finally:
                    os._exit(0)
        except OSError as error:
            _send(descriptors[_TO_OWNER], {"error": f"its shim could not be forked: {error}"})
        for number in descriptors:
            os.close(number)


class Shim:
    def __init__(self, stream: list[int]) -> None:
        self._stream = stream
        for number in stream:
            os.set_inheritable(number, False)
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._null = os.open(os.devnull, os.O_RDWR)
        self._received = b""
        self._owner_gone = False
        self._exits: dict[int, int] = {}
        self._tails: dict[int, bytes] = {}  # by pipe
        self._open_pipes: set[int] = set()
        self._oom_file: int | None = None
        self._oom = False
        self._pid = 0
        self._stderr = self._parent_lock = -1
        self._reply(pid=os.getpid())
        self._plan: dict[str, Any] = self._next_line() or {}

    def serve(self) -> None:
        if not self._plan:
            return
        os.umask(0o022)
        # Shared by all shims, so that none removes a parent cgroup that another is about to use.
        self._parent_lock = os.open(os.path.dirname(self._plan["folder"]), os.O_RDONLY)
        fcntl.flock(self._parent_lock, fcntl.LOCK_SH)
        try:
            if "config" in self._plan:
                error = self._create()
                self._reply(error=error)
                while not error and (command := self._next_line()):
                    started = command == ["start"] and self._start_through_fifo()
                    self._reply(error=None if started else self._run(command)[0])
        finally:
            self._end()

    def _create(self) -> str | None:
        plan, folder = self._plan, self._plan["folder"]
        try:
            os.mkdir(folder, 0o700)
            # Held until we exit, however we exit. A sweep leaves a locked folder alone.
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
            os.mkdir(f"{folder}/root")
            if device := plan.pop("device", None):
                _mount_privately(f"{folder}/workspace", *device)
            if plan.pop("exec_root", False) and os.statvfs(folder).f_flag & os.ST_NOEXEC:
                # If it fails, so does the runtime.
                root = os.fsencode(f"{folder}/root")
                _libc.mount(b"tmpfs", root, b"tmpfs", _MS_NOSUID_NODEV, b"mode=755,size=1m")
            for path, target in plan.pop("links").items():
                os.makedirs(os.path.dirname(f"{folder}/root{path}"), exist_ok=True)
                os.symlink(target, f"{folder}/root{path}")
            for name, content in (("config.json", plan.pop("config")), (PLAN, json.dumps(plan))):
                with open(f"{folder}/{name}", "wb") as file:
                    file.write(content.encode())
            create = ["create", "--bundle", folder, "--pid-file", f"{folder}/pid"]
            error, self._stderr = self._run(create, self._stream)
            if not error:
                with open(f"{folder}/pid", "rb") as pid:
                    self._pid = int(pid.read())
                self._watch_memory()
            return error
        except OSError as fault:
            return str(fault)

    def _start_through_fifo(self) -> bool:
        """Do what `runc start` does, without the cost of running it. False if it is still to do."""
        if not (path := self._plan["start_fifo"]):
            return False
        try:
            fifo = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return False
        # The created process waits for a reader, writes a byte, and executes the command.
        self._open_pipes.add(fifo)
        self._tails[fifo] = b""
        self._wait(lambda: bool(self._tails[fifo]) or self._pid in self._exits, COMMAND_SECONDS)
        if self._tails[fifo]:
            os.unlink(path)
        return bool(self._tails[fifo])

    def _end(self) -> None:
        if self._pid and self._pid not in self._exits:
            # It is our child and not yet reaped, so the number cannot be another's.
            os.kill(self._pid, signal.SIGKILL)
            self._wait(lambda: self._pid in self._exits, COMMAND_SECONDS)
        # Only now does the owner see the stream end. gVisor closes it before it exits, and a kill
        # in between would hide the exit code.
        for number in self._stream:
            os.close(number)
        self._note_oom()
        if self._pid not in self._exits or self._plan["needs_delete"]:
            self._run(["delete", "--force"])
        # A runtime that was killed halfway knows nothing of the cgroups that it made.
        deadline = time.monotonic() + COMMAND_SECONDS
        while not (gone := all(map(_remove_cgroup, self._plan["cgroups"]))):
            if time.monotonic() > deadline:
                break
            self._wait(lambda: False, 0.02)
        if gone:  # else the folder stays, for a sweep to try again
            # Newer versions of gVisor keep a network namespace mounted at the second.
            for mounted in ("root", "state/null-netns", "workspace"):
                _libc.umount2(os.fsencode(f"{self._plan['folder']}/{mounted}"), _MNT_DETACH)
            _remove_folder(self._plan["folder"])
        self._release_parent_cgroups()
        stderr = self._tails.get(self._stderr, b"").decode(errors="replace")
        self._reply(
            ending={"exit_code": self._exits.get(self._pid), "oom": self._oom, "stderr": stderr}
        )

    def _release_parent_cgroups(self) -> None:
        fcntl.flock(self._parent_lock, fcntl.LOCK_UN)
        try:
            fcntl.flock(self._parent_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in filter(os.path.isdir, self._plan.get("parent_cgroups", ())):
                os.rmdir(path)
        except OSError:
            pass  # we are not the last
        os.close(self._parent_lock)

    def _run(self, arguments: list[str], stdio: list[int] | None = None) -> tuple[str | None, int]:
        """Run the runtime. Returns why it failed, if it did, and the pipe that was its stderr."""
        plan = self._plan
        command = [*plan["runtime"], "--root", f"{plan['folder']}/state", *arguments, plan["name"]]
        pipe, theirs = os.pipe()
        self._open_pipes.add(pipe)
        self._tails[pipe] = b""
        stdio = stdio or [self._null] * 2
        try:
            pid = os.posix_spawn(
                command[0],
                command,
                os.environ,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, source, number)
                    for number, source in enumerate((*stdio, theirs))
                ],
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        except OSError as error:
            return str(error), pipe
        finally:
            os.close(theirs)
        if not self._wait(lambda: pid in self._exits, COMMAND_SECONDS):
            os.kill(pid, signal.SIGKILL)
            return f"`{arguments[0]}` did not finish in {COMMAND_SECONDS} s", pipe
        if status := self._exits.pop(pid):
            return self._tails[pipe].decode(errors="replace") or f"exit code {status}", pipe
        return None, pipe

    def _next_line(self) -> Any:
        """None once there is no more to do."""
        self._wait(lambda: b"\n" in self._received or self._owner_gone or self._pid in self._exits)
        line, whole, self._received = self._received.partition(b"\n")
        return json.loads(line) if whole and not self._owner_gone else None

    def _reply(self, **message: object) -> None:
        self._owner_gone |= not _send(_TO_OWNER, message)

    def _wait(self, done: Callable[[], bool], seconds: float | None = None) -> bool:
        deadline = None if seconds is None else time.monotonic() + seconds
        while not done():
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                return False
            sources = [*self._open_pipes, *[_OWNER] * (not self._owner_gone)]
            events = [] if self._oom_file is None else [self._oom_file]
            if self._signals in select.select([self._signals, *sources], [], events, left)[0]:
                os.read(self._signals, 4096)
            # systemd removes an empty cgroup at once, so a kill must be seen as it is counted.
            self._note_oom()
            self._reap()
            # Asked again, so that what a process wrote is in hand by the time that its exit is.
            for source in select.select(sources, [], [], 0)[0]:
                self._read(source)
        return True

    def _read(self, source: int) -> None:
        try:
            data = os.read(source, 65536)
        except OSError:
            data = b""
        if source == _OWNER:
            self._received += data
            self._owner_gone = not data
        elif data:
            self._tails[source] = (self._tails[source] + data)[-_STDERR_TAIL:]
            if source == self._stderr:
                # What a sandbox writes here costs time that no limit of its own counts.
                time.sleep(0.001)
        else:
            self._open_pipes.remove(source)

    def _reap(self) -> None:
        try:
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(found[1])
                self._exits[found[0]] = code if code >= 0 else 128 - code
        except ChildProcessError:
            pass

    def _watch_memory(self) -> None:
        if path := self._plan["oom_file"]:
            try:
                self._oom_file = os.open(path, os.O_RDONLY)
            except OSError:
                return  # the owner finds that the limit is missing
            self._note_oom()

    def _note_oom(self) -> None:
        if self._oom_file is not None:
            try:
                words = os.pread(self._oom_file, 4096, 0).split()
                self._oom |= words[words.index(b"oom_kill") + 1] != b"0"
            except (OSError, ValueError):
                self._oom_file = None


def _send(pipe: int, message: dict[str, object]) -> bool:
    data = json.dumps(message).encode() + b"\n"
    try:
        while data:
            data = data[os.write(pipe, data) :]
    except OSError:
        return False
    return True


def _mount_privately(path: str, device: str, options: str) -> None:
    """Only this shim and its runtime see the mount, so it cannot outlast them."""
    os.mkdir(path)
    if (
        _libc.unshare(_CLONE_NEWNS)
        or _libc.mount(None, b"/", None, _MS_REC_SLAVE, None)
        or _libc.mount(
            device.encode(), os.fsencode(path), b"ext4", _MS_NOSUID_NODEV, options.encode()
        )
    ):
        raise OSError(f"cannot mount {device}: {os.strerror(ctypes.get_errno())}")


def _remove_cgroup(path: str) -> bool:
    try:
        os.rmdir(path)
    except OSError:
        try:
            with open(f"{path}/cgroup.procs", "rb") as members:
                for pid in map(int, members):
                    if pid:  # 0 stands for one in a namespace that we cannot see
                        os.kill(pid, signal.SIGKILL)
        except OSError:
            pass
    return not os.path.exists(path)


def _remove_folder(path: str) -> None:
    """It holds only the runtime's state and empty mount points. No link is followed."""
    try:
        for entry in list(os.scandir(path)):
            if entry.is_dir(follow_symlinks=False):
                _remove_folder(entry.path)
            else:
                os.unlink(entry.path)
        os.rmdir(path)
    except OSError:
        pass


if __name__ == "__main__":
    fork_shims()
