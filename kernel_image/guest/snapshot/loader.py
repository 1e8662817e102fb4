"""A program for x86_64 Linux that makes the system calls in a table, and then jumps.

Whatever replaces or reads all of a process's memory cannot itself live in that memory, as Python
does. These few instructions need no stack, heap or library.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

PAGE = 4096
BASE = 0x1000_0000_0000  # where it runs: Linux puts nothing of its own accord within terabytes
CODE_OFFSET = 256
FAILED = 70  # its exit status

READ, WRITE, OPEN, CLOSE = 0, 1, 2, 3
MMAP, MPROTECT, MUNMAP, RT_SIGACTION, PREAD = 9, 10, 11, 13, 17
MREMAP, MADVISE, RECVFROM, PRCTL, ARCH_PRCTL, EXIT, RSEQ = 25, 28, 45, 157, 158, 231, 334
ANY = -1  # as a result
JUMP = -1  # no system call: jump to the second argument, and pass it the first

# fmt: off
_FIND_VDSO = bytes.fromhex(
    "58"              # find: pop  rax            ; past the arguments and the environment,
    "4883f821"        #       cmp  rax, 33        ; to AT_SYSINFO_EHDR
    "75f9"            #       jne  find
    "5d"              #       pop  rbp            ; the vDSO's address
)
_RUN_TABLE = bytes.fromhex(
    "488d2571000000"  #       lea  rsp, [table]
    "58"              # next: pop  rax            ; Call.number
    "5f5e5a"          #       pop  rdi, rsi, rdx  ; Call.arguments
    "415a41584159"    #       pop  r10, r8, r9
    "59"              #       pop  rcx            ; Call.from_vdso, as a mask
    "4821e9"          #       and  rcx, rbp
    "4801cf"          #       add  rdi, rcx
    "4885c0"          #       test rax, rax
    "7819"            #       js   jump
    "0f05"            #       syscall
    "59"              #       pop  rcx            ; Call.result
    "4839c8"          #       cmp  rax, rcx
    "74e2"            #       je   next
    "48ffc1"          #       inc  rcx            ; ANY
    "74dd"            #       jz   next
    "bf46000000"      #       mov  edi, FAILED
    "b8e7000000"      #       mov  eax, EXIT
    "0f05"            #       syscall
    "ffe6"            # jump: jmp  rsi
)
# fmt: on
CODE = (_FIND_VDSO + _RUN_TABLE).ljust(128, b"\0")  # the table follows
RUN_TABLE = len(_FIND_VDSO)  # the entry for a process that is already running

_ROW = struct.Struct("<9q")
ROW_SIZE = _ROW.size


class Call(NamedTuple):
    number: int
    arguments: tuple[int, ...]
    result: int = 0  # any other ends the process
    from_vdso: bool = False  # the first argument counts from the vDSO, whose address is random


def table(calls: list[Call]) -> bytes:
    return b"".join(
        _ROW.pack(call.number, *(*call.arguments, *[0] * 6)[:6], -call.from_vdso, call.result)
        for call in calls
    )


def whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


def executable(calls: list[Call], constants: bytes, size: int) -> bytes:
    """The first `size` bytes of an ELF file, which are loaded at BASE and end in `constants`."""
    elf = b"\x7fELF\x02\x01\x01".ljust(16, b"\0")
    elf += struct.pack("<HHIQQQIHHH6x", 2, 62, 1, BASE + CODE_OFFSET, 64, 0, 0, 64, 56, 2)
    elf += struct.pack("<II6Q", 1, 7, 0, BASE, BASE, size, size, PAGE)  # PT_LOAD
    # PT_GNU_STACK. Without it, older kernels make all readable memory executable.
    elf += struct.pack("<II6Q", 0x6474E551, 6, 0, 0, 0, 0, 0, 0)
    program = elf.ljust(CODE_OFFSET, b"\0") + CODE + table(calls)
    return program + bytes(size - len(program) - len(constants)) + constants
