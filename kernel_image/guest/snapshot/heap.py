"""Arranges the template's heap so that copies share as much of it as they can."""

from __future__ import annotations

import ctypes
from ctypes import c_int, c_size_t, c_uint
from typing import Any

from .layout import POOL


class _Mallinfo(ctypes.Structure):
    _fields_ = (("others", c_int * 9), ("top_size", c_int))


def keep_large_blocks() -> None:
    """Have glibc put blocks of a few megabytes in its heap, and not in mappings that copies read.

    It does so by itself once such a block has been freed, as in any program that uses arrays.
    """
    bytes(8 * 2**20)


def fill_holes() -> None:
    """Allocate, for good, the free blocks that lie between live ones.

    Allocators use those first, and each would cost a copy a whole page of private memory.
    """
    api: Any = ctypes.PyDLL(None)
    api.malloc.restype = api.sbrk.restype = api.PyObject_Malloc.restype = c_size_t
    api.mallinfo.restype = _Mallinfo
    for size in range(16, 513, 16):
        # A pool's header starts with the number of its blocks that are in use.
        while c_uint.from_address(api.PyObject_Malloc(c_size_t(size)) & -POOL).value > 1:
            pass
    top = api.sbrk(c_size_t(0)) - api.mallinfo().top_size
    for size in (2**16, 2**13, 2**11, 2**9, 2**7, 2**4):
        while 0 < api.malloc(c_size_t(size)) < top:
            pass
