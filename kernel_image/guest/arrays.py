"""How to pickle large numpy, pandas, Arrow and Polars data without copying it.

Memory that several arrays share is written once, so a restore needs no more than the kernel had.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import operator
import pickle
import sys
import weakref
from typing import Any

from . import object_arrays, revive

LARGE = 2**18  # anything smaller is left to its library's own way

# By an array's id: what stands for its memory, and holds the array, while a pickler has it.
_memories: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# Holding the buffers, until the fork ends, keeps their addresses from being used again.
_buffers: dict[tuple[int, int], Any] = {}  # by address and size: the buffer that is written for it
_longest_buffers: dict[int, Any] = {}  # by address


class _Bytes:
    def __init__(self, flat: Any) -> None:
        self._flat = flat

    def __reduce__(self) -> Any:
        return sys.modules["numpy"].frombuffer, (pickle.PickleBuffer(self._flat.view("u1")), "u1")


def reduce(obj: Any) -> Any:
    """A value for `reducer_override`."""
    reducer = _reducer_for(type(obj).__module__, type(obj).__name__)
    return reducer(obj) if reducer else NotImplemented


@functools.cache
def _reducer_for(module: str, name: str) -> Any:
    if module == "pandas.core.internals.blocks":
        return _reduce_block
    return {
        ("numpy", "ndarray"): _reduce_ndarray,
        ("pandas", "ArrowExtensionArray"): _reduce_arrow_column,
        ("pandas", "ArrowStringArray"): _reduce_arrow_column,
        ("pandas", "ArrowStringArrayNumpySemantics"): _reduce_arrow_column,
        ("pandas", "SingleBlockManager"): _reduce_series_manager,
        ("pyarrow", "Buffer"): _reduce_buffer,
        ("polars", "DataFrame"): _reduce_polars_frame,
        ("polars", "Series"): _reduce_polars_series,
    }.get((str(module).partition(".")[0], name))


def _reduce_ndarray(array: Any) -> Any:
    """numpy copies an array of dates or one with gaps, and writes each view apart."""
    if array.nbytes < LARGE:
        return NotImplemented
    root = _root(array)
    memory = _memories.get(id(root)) or _memory(root)
    if memory is None or array.flags.writeable > root.flags.writeable:
        return NotImplemented
    _memories[id(root)] = memory
    view = (array.shape, array.dtype, memory, array.ctypes.data - root.ctypes.data, array.strides)
    return (type(array), view) if array.flags.writeable else (revive.read_only_array, view)


def _root(array: Any) -> Any:
    """The array whose memory this one is a view of."""
    base = array.base
    if type(base).__name__ == "DummyArray":  # as `sliding_window_view` makes
        base = base.base
    return _root(base) if type(base) is type(array) else array


def _memory(root: Any) -> Any:
    ordered = root.transpose(sorted(range(root.ndim), key=lambda axis: -root.strides[axis]))
    if not ordered.flags.c_contiguous:
        return None
    flat = ordered.reshape(-1)
    if flat.dtype == object:
        return object_arrays.in_slices(flat)
    return None if flat.dtype.hasobject else _Bytes(flat)


def _reduce_block(block: Any) -> Any:
    """Frames share a column's array until one writes to it, but pandas does not pickle that.

    So that a write to one restored frame cannot show in another, a small array is written apart,
    as a new view. A large one stays shared, and its block is told so.
    """
    make, (values, *rest) = block.__reduce__()
    arguments = (values[:], *rest)
    if _stays_shared(block):
        return revive.shared_block, (make, *arguments)
    return make, arguments


def _reduce_series_manager(manager: Any) -> Any:
    """Its own pickle has the array, but no block."""
    if not _stays_shared(manager.blocks[0]):
        return NotImplemented
    return type(manager), (manager.blocks[0], manager.axes[0])


def _is_arrow(values: Any) -> bool:
    return hasattr(values, "_pa_array")


def _stays_shared(block: Any) -> bool:
    if _is_arrow(block.values) or block.values.nbytes < LARGE:  # Arrow's data never changes
        return False
    return hasattr(block, "refs") and block.refs.has_reference()  # since pandas 2


def _reduce_arrow_column(column: Any) -> Any:
    """pandas joins the chunks, which is a copy. That suits only a small slice of a large column."""
    if not _is_arrow(column):
        return NotImplemented
    chunked = vars(column)["_pa_array"]
    with contextlib.suppress(TypeError, NotImplementedError):  # Arrow cannot size every type
        if chunked.nbytes < LARGE:
            return NotImplemented
    state = vars(column) | {"_pa_array": chunked.chunks, "_cache": {}}
    return vars(copyreg)["__newobj__"], (type(column),), state


def _reduce_buffer(buffer: Any) -> Any:
    """Arrow makes a new object each time that it is asked for a buffer, which hides the sharing."""
    address, size = key = buffer.address, buffer.size
    if size < LARGE // 16:
        return NotImplemented
    if key not in _buffers:
        if _longest_buffers.setdefault(address, buffer).size < size:
            _longest_buffers[address] = buffer
        _buffers[key] = _longest_buffers[address]
    if _buffers[key] is buffer:
        return NotImplemented
    return operator.getitem, (_buffers[key], slice(size))


def _reduce_polars_frame(frame: Any) -> Any:
    return (type(frame), (frame.get_columns(),)) if frame.width else NotImplemented


def _reduce_polars_series(series: Any) -> Any:
    """Polars serializes into a copy, but lends its memory to Arrow."""
    # Arrow would get the addresses of Python objects.
    if series.estimated_size() < LARGE or "Object" in str(series.dtype):
        return NotImplemented
    try:
        level = sys.modules["polars"].CompatLevel.newest()
        chunks = [chunk.to_arrow(compat_level=level) for chunk in series.get_chunks()]
    except (ImportError, ValueError):  # no pyarrow, or a type that it lacks
        return NotImplemented
    return revive.polars_series, (series.name, series.dtype, chunks)
