"""Saves this process. As with fork, the call returns here, and again in each copy.

A fork is what gets saved, since it can stand still, and since libraries stop their threads for one.
It sends its own memory: the AppArmor profile lets nobody read /proc/PID/mem.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
import socket
import struct
import sys
import threading
from collections.abc import Iterator
from ctypes import byref, c_int, c_long, c_uint, c_void_p
from typing import Any

from . import Unsuitable, layout, loader
from .layout import Region
from .loader import BASE, Call

# PyDLL keeps the GIL through a call, so the interpreter is in one state before and after.
_libc: Any = ctypes.PyDLL(None, use_errno=True)
_libc.mmap.restype = _libc.pthread_self.restype = c_void_p

_PR_GET_TID_ADDRESS, _PR_SET_MM_MAP_SIZE = 40, 15
_MAP_FIXED_NOREPLACE = 0x100000
_RSEQ_SIGNATURE = 0x53053053
_ORDERS_SIZE = 2**20  # of the table that the fork is sent
_CHUNK = 2**30  # one write takes less than 2 GiB
_CONTEXT_SIZE = 8192  # more than any ucontext_t


def check_platform() -> None:
    if os.uname().machine != "x86_64" or sys.maxsize < 2**32:
        raise Unsuitable("the image is not for x86_64")
    if not hasattr(_libc, "gnu_get_libc_version"):
        raise Unsuitable("the image's C library is not glibc")
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 14):
        raise Unsuitable("the image's Python is not CPython 3.10 to 3.13")
    if _system_call(loader.PRCTL, layout.PR_SET_MM, _PR_SET_MM_MAP_SIZE, byref(c_uint()), 0, 0):
        raise Unsuitable("this Linux was built without CONFIG_CHECKPOINT_RESTORE")


def fork() -> int:
    """Without Python's at-fork handlers: the child goes on as the kernel, not as its worker."""
    if (pid := int(_libc.fork())) < 0:
        raise OSError(ctypes.get_errno(), "fork failed")
    return pid


def save(own_path: str) -> list[memoryview] | bytes:
    """The pieces of a program that becomes this process; or in such a copy, its environment."""
    saved = ctypes.create_string_buffer(_CONTEXT_SIZE)
    handlers = _signal_handlers()
    thread_id = c_void_p()
    _system_call(loader.PRCTL, _PR_GET_TID_ADDRESS, byref(thread_id))
    ours, theirs = (end.detach() for end in socket.socketpair())
    if (pid := fork()) == 0:
        _freeze(saved, theirs)
        environment = b""
        while entry := ctypes.string_at(layout.ENVIRONMENT + len(environment)):
            environment += entry + b"\0"
        _resume(handlers, thread_id.value or 0)
        return environment
    os.close(theirs)
    with socket.socket(fileno=ours) as channel:
        bounds = _bounds(pid, heap_end=int.from_bytes(channel.recv(8), "little"))
        regions = layout.regions(pid)
        program = layout.Program(own_path, [region for region in regions if region.is_vdso])
        for region, data in _read(channel, theirs, regions):
            program.add(region, data)
    _check_threads()
    setcontext = ctypes.cast(_libc.setcontext, c_void_p).value or 0
    return program.finish(bounds, _libc.pthread_self(), setcontext, ctypes.addressof(saved))


def _check_threads() -> None:
    """A copy would lack those that did not stop for the fork. jemalloc is known to cope."""
    for thread in os.listdir("/proc/self/task"):
        with open(f"/proc/self/task/{thread}/comm") as comm:
            name = comm.read().strip()
        if int(thread) != os.getpid() and name != "jemalloc_bg_thd":
            raise Unsuitable(f"a thread ({name}) was started while the kernel loaded")


def _system_call(*arguments: Any) -> int:
    return int(_libc.syscall(*(c_long(a) if isinstance(a, int) else a for a in arguments)))


def _signal_handlers() -> dict[int, Any]:
    """By the system call, as libc's sigaction hides the signals that its threads use."""
    handlers = {
        number: ctypes.create_string_buffer(32)
        for number in range(1, signal.NSIG)
        if number not in (signal.SIGKILL, signal.SIGSTOP)
    }
    for number, handler in handlers.items():
        _system_call(loader.RT_SIGACTION, number, 0, handler, 8)
    return handlers


def _freeze(saved: Any, channel: int) -> None:
    """Save the registers, and leave Python for the loader, which reports and awaits its table."""
    orders = BASE + len(loader.CODE) + 2 * loader.ROW_SIZE
    heap_end = ctypes.addressof(c_void_p.in_dll(_libc, "__curbrk"))
    calls = [
        Call(loader.WRITE, (channel, heap_end, 8), 8),
        Call(loader.RECVFROM, (channel, orders, _ORDERS_SIZE, socket.MSG_WAITALL), _ORDERS_SIZE),
    ]
    code = loader.CODE + loader.table(calls)
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED_NOREPLACE
    if _libc.mmap(c_void_p(BASE), c_long(layout.PROGRAM_SIZE), 7, flags, -1, c_long(0)) != BASE:
        os._exit(loader.FAILED)
    ctypes.memmove(BASE, code, len(code))
    context = ctypes.create_string_buffer(_CONTEXT_SIZE)
    _libc.getcontext(context)
    # uc_link and uc_stack. makecontext wants a stack, though the loader uses none.
    struct.pack_into("4Q", context, 8, 0, BASE, 0, layout.PROGRAM_SIZE)
    _libc.makecontext(context, c_void_p(BASE + loader.RUN_TABLE), 0)
    _libc.swapcontext(saved, context)


def _resume(handlers: dict[int, Any], thread_id: int) -> None:
    """Tell Linux and libc what they knew of each other in the saved process."""
    _system_call(loader.MUNMAP, BASE, layout.PROGRAM_SIZE)
    c_int.from_address(thread_id).value = threading.get_native_id()
    for number, handler in handlers.items():
        _system_call(loader.RT_SIGACTION, number, handler, 0, 8)
    if hasattr(_libc, "__rseq_size") and (size := c_uint.in_dll(_libc, "__rseq_size").value):
        area = _libc.pthread_self() + c_long.in_dll(_libc, "__rseq_offset").value
        _system_call(loader.RSEQ, area, max(size, 32), 0, _RSEQ_SIGNATURE)


def _bounds(pid: int, heap_end: int) -> bytes:
    """A prctl_mm_map: where the code, data, heap, stack, arguments and environment are."""
    with open(f"/proc/{pid}/stat", "rb") as stat:
        fields = dict(enumerate(stat.read().rpartition(b")")[2].split(), 3))  # as in proc(5)
    before, after = (
        [int(fields[n]) for n in part] for part in ((26, 27, 45, 46, 47), (28, 48, 49, 50, 51))
    )
    return struct.pack("<12QIi", *before, heap_end, *after, 0, 0, -1)


def _read(
    channel: socket.socket, their_end: int, regions: list[Region]
) -> Iterator[tuple[Region, memoryview | None]]:
    calls = []
    for region in (region for region in regions if region.is_saved):
        if not region.protection & mmap.PROT_READ:
            calls.append(Call(loader.MPROTECT, (region.start, region.size, mmap.PROT_READ)))
        for at in range(region.start, region.end, _CHUNK):
            size = min(_CHUNK, region.end - at)
            calls.append(Call(loader.WRITE, (their_end, at, size), size))
    orders = loader.table([*calls, Call(loader.EXIT, ())])
    channel.sendall(orders + bytes(_ORDERS_SIZE - len(orders)))
    with channel.makefile("rb") as stream:
        for region in regions:
            if region.is_saved:
                yield region, _receive(stream, region.size)
            elif not region.is_vdso:
                yield region, None


def _receive(stream: Any, size: int) -> memoryview:
    """Into memory that stays untouched where it is zero: allocators reserve gigabytes."""
    data, zeros = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), bytes(2**18)
    for at in range(0, size, len(zeros)):
        wanted = min(len(zeros), size - at)
        if len(chunk := stream.read(wanted)) < wanted:
            raise OSError("the fork ended before it had sent its memory")
        if chunk != zeros:
            data[at : at + wanted] = chunk
    return memoryview(data)
