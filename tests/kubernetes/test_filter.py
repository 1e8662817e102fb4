"""The filter that a pod installs on itself."""

import ctypes
import json
import os
import struct

import pytest

from kernelpool.backends.kubernetes import bootstrap, bpf
from kernelpool.backends.profiles import seccomp_profile
from support.cells import evaluate

NUMBERS = json.loads(bpf.NUMBERS_FILE.read_bytes())
MACHINES = [("x86_64", 0xC000003E), ("aarch64", 0xC00000B7)]
ALLOW, EPERM, KILL = 0x7FFF0000, 0x50001, 0x80000000


def verdict(program, architecture, number, *arguments):
    """Runs it as Linux would, so that the other processor's is tested too."""
    data = struct.pack("<IIQ6Q", number, architecture, 0, *(*arguments, *[0] * 6)[:6])
    steps, at, held = list(struct.iter_unpack("<HBBI", bytes.fromhex(program))), 0, 0
    while True:
        operation, yes, no, operand = steps[at]
        at += 1
        if operation == 0x06:
            return operand
        if operation == 0x20:
            (held,) = struct.unpack_from("<I", data, operand)
        elif operation == 0x54:
            held &= operand
        else:
            at += yes if held == operand else no


def test_every_call_of_the_profile_has_libseccomps_number():
    resolve = ctypes.CDLL("libseccomp.so.2").seccomp_syscall_resolve_name_arch
    names = {name for rule in json.loads(seccomp_profile())["syscalls"] for name in rule["names"]}
    assert names == set(NUMBERS), f"{bpf.NUMBERS_FILE} must list the calls of the profile"
    for name in names:
        known = [resolve(ctypes.c_uint32(code), name.encode()) for _, code in MACHINES]
        if known != [-1, -1]:  # newer than the library
            assert NUMBERS[name] == [n if n >= 0 else None for n in known], name


@pytest.mark.parametrize("column", [0, 1])
def test_verdicts_are_the_profiles(column):
    machine, code = MACHINES[column]
    program = bpf.filters(ip_sockets=True)[machine]
    number = {name: numbers[column] for name, numbers in NUMBERS.items()}
    allowed = {n for n in range(600) if verdict(program, code, n) == ALLOW}
    assert allowed == set(number.values()) - {None} - {
        number[name] for name in ("socket", "socketpair", "clone3")
    }
    assert verdict(program, code, number["clone"], 0x10000000) == EPERM  # a user namespace
    assert verdict(program, code, number["socket"], 2, 1 | os.O_CLOEXEC) == ALLOW
    assert verdict(program, code, number["socket"], 2, 3) == EPERM  # raw
    assert verdict(program, code, number["socket"], 2**32 + 1, 1) == EPERM
    assert verdict(program, code, 0x40000000 + number["read"]) == EPERM  # x32
    assert verdict(program, 0x40000003, number["read"]) == KILL  # i386


def test_first_process_takes_over_the_streams_and_confines_itself(session):
    """Both halves of the bootstrap, inside a Docker sandbox, which does allow IP sockets."""
    then = (
        "import os, resource, socket\n"
        "print('KUBERNETES_PORT' in os.environ, resource.getrlimit(resource.RLIMIT_NOFILE))\n"
        "try: socket.socket()\n"
        "except OSError as error: print(error.strerror)"
    )
    order = bootstrap.order(
        "confine",
        command=["python", "-c", then],
        limits={"memory": 2**29, "cpus": 0.5, "pids": 16, "open_files": 40},
        folders={"/workspace": {"size": 2**27, "executable": False}},
        filters=bpf.filters(ip_sockets=False),
    )
    code = f"""
import os, socket, subprocess
socket.socket().close()
os.environ['KUBERNETES_PORT'] = '1'
first = subprocess.Popen({bootstrap.RECEIVER}, stdout=-1)
second = subprocess.Popen({bootstrap.SENDER}, stdin=-1, stdout=-1)
second.stdin.write({order!r}); second.stdin.flush()
logged = first.communicate()[0]
second.kill()
logged, second.communicate()[0].decode()
"""
    logged, streamed = evaluate(session, code)
    report, *printed = streamed.splitlines()
    assert logged == b""
    assert printed == ["False (40, 40)", "Network is unreachable"]
    assert set(json.loads(report)["missing"]) == {"cpu", "processes", "noexec", "disk"}
