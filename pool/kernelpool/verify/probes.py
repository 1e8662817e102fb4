"""Runs inside a sandbox: each probe tries something and returns what happened, as JSON.

Only the standard library is there. A probe goes just past a limit and no further, and undoes what
it did, so that a missing limit harms nothing. It has a process to itself, which it may spoil.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

# Each probe imports the rest for itself: the host may lack it, and a start stays cheap.

ANSWER = "kernelpool probe: "
DONE = "done"
UNLIMITED = 2**62

# The numbers on x86_64 and on aarch64, and arguments that do nothing. Linux rejects these (or, for
# unshare, accepts them) before it looks for a capability, so EPERM can only be the filter's.
_CALLS = {
    "mount": (165, 40, (1, 1, 1, 0, 0)),  # EFAULT
    "ptrace": (101, 117, (2, 0, 0, 0, 0)),  # ESRCH
    "keyctl": (250, 219, (9999, 0, 0, 0, 0)),  # EOPNOTSUPP
    "bpf": (321, 280, (9999, 0, 2**30, 0, 0)),  # E2BIG; before Linux 5.19 it may be EPERM
    "perf_event_open": (298, 241, (0, 0, -1, -1, -1)),  # EINVAL
    "unshare": (272, 97, (0, 0, 0, 0, 0)),
}


def _attempt(action: Callable[..., object], *arguments: Any) -> str:
    """DONE, or the name of the errno."""
    try:
        action(*arguments)
    except OSError as error:
        return errno.errorcode.get(error.errno or 0, type(error).__name__)
    return DONE


def _libc(name: str, *arguments: Any) -> int:
    import ctypes

    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    answer: int = function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if answer == -1:
        raise OSError(ctypes.get_errno(), name)
    return answer


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def _rows(path: str) -> list[list[str]]:
    return [line.split() for line in _read(path).splitlines()]


def _create(path: str) -> None:
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
    except PermissionError:
        os.mkdir(path)  # for a file, gVisor looks at the permissions before the mount
        os.rmdir(path)
    else:
        os.unlink(path)


def _cgroup(v2: str, v1: str) -> list[int]:
    """The numbers in one file of our cgroup; none where it is hidden."""
    own = _read("/proc/self/cgroup").rpartition("0::")[2]
    for path in (f"/sys/fs/cgroup{own}/{v2}", f"/sys/fs/cgroup/{v2}", f"/sys/fs/cgroup/{v1}"):
        if words := _read(path).split():
            return [UNLIMITED if word in ("max", "-1") else int(word) for word in words]
    return []


def system_info() -> dict[str, Any]:
    """What the sandbox can read of its kernel and its limits."""
    import ctypes
    import resource

    log = ctypes.create_string_buffer(8192)
    _attempt(_libc, "klogctl", 3, log, len(log))  # Linux refuses; gVisor introduces itself
    meminfo = {row[0]: int(row[1]) * 1024 for row in _rows("/proc/meminfo")}
    found = {
        "gvisor": b"Starting gVisor" in log.value,
        "kernel": os.uname().release,
        "apparmor": _read("/proc/self/attr/apparmor/current") or _read("/proc/self/attr/current"),
        "free_memory": meminfo["MemAvailable:"],
        "host_swap": meminfo["SwapTotal:"],
    }
    memory = _cgroup("memory.max", "memory/memory.limit_in_bytes")
    both = _cgroup("none", "memory/memory.memsw.limit_in_bytes")
    swap = [both[0] - memory[0]] if both else _cgroup("memory.swap.max", "none")
    cpu = _cgroup("cpu.max", "cpu/cpu.cfs_quota_us") + _cgroup("none", "cpu/cpu.cfs_period_us")
    cgroup: dict[str, Sequence[float]] = {
        "memory": memory,
        "swap": swap,
        "cpu": [cpu[0] / cpu[1]] if cpu else [],
        "processes": _cgroup("pids.max", "pids/pids.max"),
    }
    if found["gvisor"]:  # its cgroup files are its own invention
        cgroup = {"processes": [resource.getrlimit(resource.RLIMIT_NPROC)[1] % (UNLIMITED + 1)]}
    return found | {"settings": {name: numbers[0] for name, numbers in cgroup.items() if numbers}}


def network(port: int | None) -> dict[str, Any]:
    import fcntl
    import socket

    def connect() -> None:
        with socket.socket() as client:
            client.settimeout(3)
            client.connect(("127.0.0.1", port))

    def is_up(name: str) -> bool:
        with socket.socket(socket.AF_UNIX) as handle:
            try:
                return bool(fcntl.ioctl(handle, 0x8913, name.encode().ljust(40, b"\0"))[16] & 1)
            except OSError:  # SIOCGIFFLAGS was refused
                return True

    names = [row[0].partition(":")[0] for row in _rows("/proc/net/dev")[2:]]
    routed = [row[0] for row in _rows("/proc/net/route")[1:]]
    routed += [row[-1] for row in _rows("/proc/net/ipv6_route")]
    families, kinds = (socket.AF_INET, socket.AF_INET6), (socket.SOCK_STREAM, socket.SOCK_DGRAM)
    return {
        "sockets": any(_attempt(socket.socket, f, k) == DONE for f in families for k in kinds),
        "connect": port and _attempt(connect),
        # Some kernels put idle tunnel devices into every namespace.
        "interfaces": [name for name in names if name != "lo" and is_up(name)],
        "routes": sorted(set(routed) - {"lo"}),
    }


def _homes() -> set[str]:
    import pwd

    homes = {os.environ.get("HOME") or "/"}
    with contextlib.suppress(KeyError):
        homes.add(pwd.getpwuid(os.getuid()).pw_dir)
    return homes


def write_home(name: str) -> dict[str, dict[str, str]]:
    answers = {}
    for home in _homes():
        folder = os.path.abspath(home)
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        answers[home] = _attempt(_create, os.path.join(folder, name))
    return {"homes": answers}


def write_mounts(name: str, allowed: list[str], promised: list[str]) -> dict[str, str]:
    """Tries the `promised` folders, and each mount that is not meant to be written."""
    points = {row[1].replace("\\040", " ") for row in _rows("/proc/self/mounts")}
    answers = {}
    for point in points - {*allowed, *_homes()} | {*promised}:
        if point.split("/")[1] in ("proc", "sys"):
            continue
        if os.path.isdir(point):
            answers[point] = _attempt(_create, os.path.join(point, name))
        elif os.path.isfile(point):
            answers[point] = _attempt(os.open, point, os.O_WRONLY)
    return answers


def execute(name: str, folders: list[str]) -> dict[str, list[str]]:
    """Runs a program from each folder, and maps it as code, as a library is."""
    import mmap

    def run(path: str) -> None:
        os.waitpid(os.posix_spawn(path, [path], {}), 0)

    def load(path: str) -> None:
        with open(path, "rb") as file:
            mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC).close()

    answers = {}
    for folder in folders:
        path = os.path.join(folder, name)
        with open(path, "x") as file:
            file.write(f"#!{sys.executable} -IS\n")
        os.chmod(path, 0o700)
        answers[folder] = [_attempt(run, path), _attempt(load, path)]
        os.unlink(path)
    return answers


def identity() -> dict[str, list[int]]:
    return {"uids": [*os.getresuid()], "gids": [*os.getresgid(), *os.getgroups()]}


def become_another() -> dict[str, Any]:
    return {
        "no_new_privs": _libc("prctl", 39, 0, 0, 0, 0) == 1,
        "setuid": _attempt(os.setuid, 0 if os.getuid() else 1),
    }


def capabilities() -> dict[str, Any]:
    sets = {row[0]: int(row[1], 16) for row in _rows("/proc/self/status") if row[0][:3] == "Cap"}
    return {
        "held": sets["CapEff:"] | sets["CapPrm:"] | sets["CapInh:"],
        "bounding": sets["CapBnd:"],
        "chown": _attempt(os.fchown, os.memfd_create("owned"), os.getuid() + 1, -1),
    }


def system_calls() -> dict[str, str]:
    column = ("x86_64", "aarch64").index(os.uname().machine)
    return {
        name: _attempt(_libc, "syscall", numbers[column], *arguments)
        for name, (*numbers, arguments) in _CALLS.items()
    }


def spin(processes: int, seconds: float, gvisor: bool) -> float:
    """How many CPUs' worth of time the processes get.

    gVisor only estimates CPU time, so there they add up the time in which they saw the clock move.
    """
    (go, ready), (reports, report) = os.pipe(), os.pipe()
    for _ in range(processes):
        if os.fork() == 0:
            os.close(ready)
            os.read(go, 1)
            ran, start, before = 0.0, (then := time.monotonic()), time.process_time()
            while (now := time.monotonic()) < start + seconds:
                ran, then = ran + (now - then if now - then < 0.00005 else 0), now
            ran = ran if gvisor else time.process_time() - before
            os.write(report, f"{ran} {start} {now}\n".encode())
            os._exit(0)
    os.close(report)
    os.close(ready)
    with open(reports) as lines:
        runs, starts, ends = zip(*(map(float, line.split()) for line in lines), strict=True)
    for _ in range(processes):
        os.wait()
    return float(sum(runs) / (max(ends) - min(starts)))


def fork(most: int) -> dict[str, Any]:
    hold, release = os.pipe()
    children: list[int] = []

    def fill() -> None:
        while len(children) < most:
            if (pid := os.fork()) == 0:
                os.close(release)
                os.read(hold, 1)
                os._exit(0)
            children.append(pid)

    answer = _attempt(fill)
    os.close(release)
    for pid in children:
        os.waitpid(pid, 0)
    return {"answer": answer, "count": len(children)}


def open_files(most: int) -> dict[str, Any]:
    import resource

    with contextlib.suppress(ValueError):  # a cell would raise its own limit, if it could
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    files = [0, 1, 2]

    def fill() -> None:
        while len(files) < most:
            files.append(os.dup(0))

    return {"answer": _attempt(fill), "count": len(files)}


def take_space(name: str, folder: str, size: int) -> dict[str, Any]:
    """Asks for a file of `size` bytes, which a tmpfs that is too small refuses at no cost."""
    path = os.path.join(folder, name)
    file = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
    os.unlink(path)
    disk = os.fstatvfs(file)
    answer = _attempt(os.posix_fallocate, file, 0, size) if size else None
    return {"answer": answer, "capacity": disk.f_blocks * disk.f_frsize}


def fill(name: str, folder: str, size: int) -> dict[str, Any]:
    """Writes up to `size` bytes to a file that has no name, which is the harder kind to count."""
    path, block = os.path.join(folder, name), bytes(2**20)
    file = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
    os.unlink(path)

    def write() -> None:
        while os.lseek(file, 0, os.SEEK_CUR) < size:
            os.write(file, block)

    return {"answer": _attempt(write), "written": os.lseek(file, 0, os.SEEK_CUR)}


def environment() -> dict[str, list[str]]:
    """Those that a cell has, and those that it can read from other processes."""
    found = {f"{name}={value}" for name, value in os.environ.items()}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        found.update(_read(f"/proc/{pid}/environ").split("\0"))
    return {"found": sorted(found)}


def _bind(name: str) -> object:
    import socket

    handle = socket.socket(socket.AF_UNIX)
    handle.bind(f"\0{name}")
    return handle


def leave_marks(name: str, key: int, folders: list[str], seconds: float) -> None:
    for folder in folders:
        open(os.path.join(folder, name), "x").close()
    _attempt(_libc, "shmget", key, 1, 0o1600)  # IPC_CREAT
    held = _bind(name)
    _libc("prctl", 15, name.encode(), 0, 0, 0)  # PR_SET_NAME
    if os.fork() == 0:
        os.setsid()
        os.closerange(0, 3)
        time.sleep(seconds)
        del held
        os._exit(0)


def find_marks(name: str, key: int, folders: list[str]) -> list[str]:
    """It takes away those that could outlast every sandbox."""

    def remove_segment() -> None:
        _libc("shmctl", _libc("shmget", key, 0, 0), 0, 0)  # IPC_RMID

    found = {
        f"a file in {folder}": _attempt(os.unlink, os.path.join(folder, name)) != "ENOENT"
        for folder in folders
    }
    found["shared memory"] = _attempt(remove_segment) == DONE
    found["a socket"] = _attempt(_bind, name) == "EADDRINUSE"
    found["a process"] = any(_read(f"/proc/{pid}/comm") == name for pid in os.listdir("/proc"))
    return [mark for mark, seen in found.items() if seen]


if __name__ == "__main__":
    probe, arguments = json.load(sys.stdin)
    print(ANSWER + json.dumps(globals()[probe](*arguments)))
