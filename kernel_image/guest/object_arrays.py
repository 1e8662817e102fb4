"""How to pickle a large numpy array of plain Python objects, such as a column of text.

Taking an object out of it changes the object's reference count, and in a fork that copies its page.
So the objects are read by address, and private copies of them are pickled, a slice at a time.
"""

from __future__ import annotations

import ctypes
import itertools
import marshal
import operator
import pickle
import sys
from typing import Any

from . import revive

_SLICE_ITEMS = 2**15  # so that a place in a slice fits in 16 bits
_SLICE_BYTES = 2**20

# CPython's objects start with a reference count. Their header ends with the type, and in a string
# the length is next.
_WORD = ctypes.sizeof(ctypes.c_size_t)
_REFERENCES, _TYPE, _LENGTH = 0, object.__basicsize__ // _WORD - 1, object.__basicsize__ // _WORD

_MARSHALLED = [id(kind) for kind in (str, bytes, int, float)]
_MARSHAL_VERSION = 2  # later ones keep references to what they write
_PLAIN = {
    *("builtins." + name for name in ("str", "bytes", "int", "float", "bool", "NoneType")),
    *("datetime." + name for name in ("date", "datetime", "time", "timedelta")),
    *("pandas." + name for name in ("NAType", "NaTType", "Timestamp", "Timedelta")),
    *("numpy." + name for name in ("str_", "float64", "int64", "bool")),
    "decimal.Decimal",
}

_marshal_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyMarshal_WriteObjectToString", ctypes.pythonapi)
)


def _words(address: int, count: int) -> Any:
    return sys.modules["numpy"].frombuffer((ctypes.c_ssize_t * count).from_address(address), "intp")


def _field(addresses: Any, index: int) -> Any:
    """One word of each object."""
    lowest = int(addresses.min())
    places = (addresses - lowest) // _WORD + index
    return _words(lowest, int(places.max()) + 1)[places]


def _is_plain(type_address: int) -> bool:
    kind = ctypes.cast(type_address, ctypes.py_object).value
    return f"{str(kind.__module__).partition('.')[0]}.{kind.__name__}" in _PLAIN


class _Empty:
    def __init__(self, flat: Any) -> None:
        self.flat = flat
        self.last_slice = bytearray()

    def __reduce__(self) -> Any:
        return sys.modules["numpy"].empty, (len(self.flat), "O")


class Slice:
    def __init__(self, target: _Empty, start: int, addresses: Any) -> None:
        self._target = target
        self._start = start
        self._addresses = addresses

    def __reduce__(self) -> Any:
        numpy, target = sys.modules["numpy"], self._target
        target.last_slice.clear()  # the pickler holds on to all that it has written
        addresses, first, places = numpy.unique(
            self._addresses, return_index=True, return_inverse=True
        )
        types = _field(addresses, _TYPE)
        repeated = numpy.flatnonzero((types == id(str)) & (_field(addresses, _REFERENCES) != 1))
        values = numpy.empty(len(addresses), object)
        copied = numpy.isin(types, _MARSHALLED)
        copies = map(_marshal_at, addresses[copied].tolist(), itertools.repeat(_MARSHAL_VERSION))
        values[copied] = list(map(marshal.loads, copies))
        values[~copied] = target.flat[self._start + first[~copied]]
        content = (
            values.tolist(),
            repeated.astype("<u2").tobytes(),
            places.astype("<u2").tobytes(),
        )
        target.last_slice = bytearray(pickle.dumps(content, 5))
        return revive.fill_objects, (target, self._start, target.last_slice)


class _Filled:
    def __init__(self, slices: list[Slice]) -> None:
        self._slices = slices

    def __reduce__(self) -> Any:
        return operator.getitem, (self._slices, -1)  # each loads as the whole array


def in_slices(flat: Any) -> object | None:
    """What pickles as this contiguous array. None if it holds objects whose identity matters."""
    numpy = sys.modules["numpy"]
    target, slices = _Empty(flat), []
    for start in range(0, len(flat), _SLICE_ITEMS):
        addresses = _words(flat.ctypes.data, len(flat))[start : start + _SLICE_ITEMS]
        if not addresses.all():  # numpy reads a null pointer as None
            return None
        types = _field(addresses, _TYPE)
        if not all(map(_is_plain, set(types.tolist()))):
            return None
        lengths = numpy.zeros(len(addresses), "intp")
        if (sized := numpy.isin(types, (id(str), id(bytes)))).any():
            lengths[sized] = _field(addresses[sized], _LENGTH)
        cuts = numpy.flatnonzero(numpy.diff(lengths.cumsum() // _SLICE_BYTES)) + 1
        for begin, end in itertools.pairwise([0, *cuts.tolist(), len(addresses)]):
            slices.append(Slice(target, start + begin, addresses[begin:end]))
    return _Filled(slices)
