"""Runs as a pod's PID 1, before any code of a user's. Only the standard library is there.

Nodes differ, so every sandbox checks its own isolation. Each task answers with lines of JSON.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import json
import os
import resource
import socket
import struct
import sys
import time
from typing import Any

_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 22, 2
_CONNECT_SECONDS = 2
# Threads cost memory, so a higher limit than this cannot be tried.
_MOST_THREADS = 4096


def _reply(answer: object) -> None:
    os.write(1, json.dumps(answer).encode() + b"\n")


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def confine(
    command: list[str],
    limits: dict[str, Any],
    folders: dict[str, dict[str, Any]],
    filters: dict[str, str],
    volume: dict[str, Any] | None = None,
) -> None:
    """Apply the restrictions that a pod's spec cannot express, say which are missing, and go on."""
    libc = ctypes.CDLL(None)
    log = ctypes.create_string_buffer(8192)
    libc.klogctl(3, log, len(log))  # Linux refuses; gVisor introduces itself
    gvisor = b"Starting gVisor" in log.value

    # A core limit of one byte also stops dumps that the node pipes to a program.
    rlimits = {"NOFILE": limits["open_files"], "CORE": 1, "MSGQUEUE": 0}
    if gvisor:  # on a shared kernel, this would count all the sandboxes together
        rlimits["NPROC"] = limits["pids"]
    if volume:
        rlimits["FSIZE"] = volume["file_size"]
        folders = {**folders, volume["path"]: {"size": volume["size"], "executable": True}}
        with contextlib.suppress(OSError):  # a new ext4 has one, which no cell could use
            os.rmdir(f"{volume['path']}/lost+found")
    for name, most in rlimits.items():
        which = getattr(resource, f"RLIMIT_{name}")
        with contextlib.suppress(ValueError):  # it is lower already
            resource.setrlimit(which, (most, most))

    missing = _disk_gaps(folders)
    if not gvisor:  # whose cgroup files are its own invention
        missing.update(_cgroup_gaps(limits))
        missing.update(_process_gaps(limits["pids"]))
    machine = os.uname().machine
    if machine not in filters or not _install(libc, bytes.fromhex(filters[machine])):
        missing["seccomp"] = f"this {machine} node did not take the filter"
    _reply({"missing": missing})

    # The kubelet adds the API server's address, even with service links off.
    kept = {name: value for name, value in os.environ.items() if not name.startswith("KUBERNETES_")}
    os.execve(sys.executable, [sys.executable, *command[1:]], kept)


def _install(libc: ctypes.CDLL, program: bytes) -> bool:
    code = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(code))
    return not libc.prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_SECCOMP_MODE_FILTER), header, 0, 0)


def _disk_gaps(folders: dict[str, dict[str, Any]]) -> dict[str, str]:
    gaps = {}
    for path, folder in folders.items():
        disk = os.statvfs(path)
        # It is rounded to pages.
        if folder["size"] and disk.f_blocks * disk.f_frsize > folder["size"] + 65536:
            gaps["disk"] = f"{path} is larger than its limit"
        if not folder["executable"] and not disk.f_flag & os.ST_NOEXEC:
            gaps.setdefault("noexec", f"programs can run from {path}")
    for line in _read("/proc/self/mounts").splitlines():
        path = line.split()[1].encode().decode("unicode_escape").encode("latin-1").decode()
        # The message queues are closed by their rlimit, and /proc holds nothing.
        if path in folders or path == "/dev/mqueue" or path.split("/")[1] == "proc":
            continue
        if (os.path.isdir(path) or os.path.isfile(path)) and os.access(path, os.W_OK):
            gaps["disk"] = f"{path} can be written, with no cap"
    return gaps


def _cgroup(*names: str) -> list[float]:
    words = "".join(_read(f"/sys/fs/cgroup/{name}") for name in names).split()
    return [float("inf") if word in ("max", "-1") else int(word) for word in words]


def _cgroup_gaps(limits: dict[str, Any]) -> dict[str, str]:
    """Each is named on cgroup v2 and then on v1. A virtual machine, as Kata's, may show neither."""
    gaps = {}
    memory = _cgroup("memory.max", "memory/memory.limit_in_bytes")
    if memory and memory[0] > limits["memory"] + 65536:
        gaps["memory"] = "the node did not apply the memory limit"
    cpu = _cgroup("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if cpu and cpu[0] / cpu[1] > limits["cpus"] * 1.01 + 0.001:
        gaps["cpu"] = "the node did not apply the CPU limit"
    swap = _cgroup("memory.swap.max")
    swap += [both - memory[0] for both in _cgroup("memory/memory.memsw.limit_in_bytes")]
    if len(_read("/proc/swaps").splitlines()) > 1 and swap != [0]:
        gaps["swap"] = "the sandbox may use the node's swap"
    return gaps


def _process_gaps(limit: int) -> dict[str, str]:
    """By trial: the node's limit is on the pod's cgroup, which a container cannot see."""
    if limit > _MOST_THREADS:
        return {"processes": f"a limit above {_MOST_THREADS} cannot be checked"}
    # In a child, so that the threads are gone, and their slots free, once it is collected.
    if (child := os.fork()) == 0:
        try:
            _thread.stack_size(128 * 1024)
            for _ in range(limit):
                _thread.start_new_thread(time.sleep, (600,))
        except RuntimeError:
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1] == 0:
        return {}
    return {"processes": f"a pod can have more than {limit}"}


def listen() -> None:
    """Accept connections on the pod's own address, until the owner hangs up."""
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    with socket.create_server(("", 0), family=family, dualstack_ipv6=both) as server:
        _reply({"port": server.getsockname()[1]})
        os.read(0, 1)


def connect() -> None:
    """Try each address that the owner names."""
    for line in sys.stdin:
        try:
            socket.create_connection(tuple(json.loads(line)), _CONNECT_SECONDS).close()
        except OSError:
            _reply({"reached": False})
        else:
            _reply({"reached": True})
