"""Reads saved variables back into a kernel.

Checkpoints on users' disks name this module's functions. Keep each name and its arguments for ever.
docs/reference/checkpoint-format.md describes the layout.
"""

from __future__ import annotations

import ast
import base64
import collections
import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import io
import json
import linecache
import marshal
import os
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any, BinaryIO

from . import module_state

END, FAILED = 0, 0xFFFFFFFF  # in place of a block's length

_strings: dict[str, str] = {}  # during a load: those that object arrays had in common


def function(code: types.CodeType, name: str, closure: Any) -> types.FunctionType:
    """A cell's function sees the live namespace, not a copy of it."""
    return types.FunctionType(code, vars(sys.modules["__main__"]), name, None, closure)


def fill(target: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def cell() -> types.CellType:
    return types.CellType()


def cached(wrapped: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(wrapped)


def fill_dispatcher(dispatcher: Any, state: tuple[dict[type, Any], dict[str, Any]]) -> None:
    for kind, implementation in state[0].items():
        dispatcher.register(kind, implementation)
    fill(dispatcher, state[1])


def fill_enum(cls: Any, state: tuple[Any, Any, dict[str, dict[str, Any]]]) -> None:
    setter, inner, members = state
    setter(cls, inner)
    for name, attributes in members.items():
        vars(cls[name]).update(attributes)


def named_tuple(name: str, fields: list[str], defaults: list[Any]) -> Any:
    return collections.namedtuple(name, fields, defaults=defaults, module="__main__")


def bare_class(name: str, bases: tuple[type, ...]) -> type:
    return type(name, bases, {"__module__": "__main__"})


def fill_dataclass(cls: type, state: tuple[dict[str, Any], dict[str, Any], dict[str, Any]]) -> None:
    """Generating the methods anew works under any Python; their bytecode would not."""
    attributes, fields, options = state
    fill(cls, attributes | {name: dataclasses.field(**field) for name, field in fields.items()})
    dataclasses.dataclass(**options)(cls)


def module(name: str, submodules: list[str]) -> types.ModuleType:
    found = importlib.import_module(name)
    for submodule in submodules:
        if submodule not in sys.modules:
            with contextlib.suppress(Exception):
                importlib.import_module(submodule)
    return found


def closed_file() -> io.StringIO:
    """What `with open(...) as f` leaves behind. Opening the file again could empty it."""
    file = io.StringIO()
    file.close()
    return file


def stream(name: str) -> Any:
    return getattr(sys, f"__{name}__")


def read_only_array(shape: Any, dtype: Any, memory: Any, offset: int, strides: Any) -> Any:
    array = importlib.import_module("numpy").ndarray(shape, dtype, memory, offset, strides)
    array.flags.writeable = False
    return array


def fill_objects(array: Any, start: int, data: bytearray) -> Any:
    """`data` pickles the values, which of them are held elsewhere too, and each item's value."""
    numpy = importlib.import_module("numpy")
    values, repeated, places = pickle.loads(data)
    data.clear()  # the unpickler holds on to all that it has read
    for index in numpy.frombuffer(repeated, "<u2").tolist():
        values[index] = _strings.setdefault(values[index], values[index])
    items = numpy.fromiter(values, object, len(values))[numpy.frombuffer(places, "<u2")]
    array[start : start + len(items)] = items
    return array


def shared_block(make: Any, *arguments: Any) -> Any:
    """A pandas block that copies its array before it writes to it."""
    block = make(*arguments)
    block.refs.add_index_reference(shared_block)  # a weak reference, to something that stays
    return block


def polars_series(name: str, dtype: Any, chunks: list[Any]) -> Any:
    polars = importlib.import_module("polars")
    parts = [polars.from_arrow(chunk, rechunk=False).cast(dtype) for chunk in chunks]
    return polars.concat(parts, rechunk=False).alias(name)


def signature(code: types.CodeType) -> list[Any]:
    """What tells a function from the others in its cell, under any Python."""
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [code.co_name, code.co_firstlineno, arguments, code.co_freevars]


def code(
    magic: bytes, bytecode: bytes, filename: str, source: str | None, mark: list[Any], nth: int
) -> Any:
    """Bytecode is for one version of Python. Any other compiles the cell's source again."""
    if source is not None:
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    if magic == importlib.util.MAGIC_NUMBER:
        return marshal.loads(bytecode)
    if source is None:
        raise ValueError("its code was generated under another version of Python")
    return alike(source, filename, mark)[nth]


def alike(source: str, filename: str, mark: list[Any]) -> list[types.CodeType]:
    """The functions in a cell that have this signature, in order: lambdas on one line."""
    top = compile(source, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return [inner for inner in _nested(top) if signature(inner) == mark]


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from _nested(constant)


class _Record(io.RawIOBase):
    """One record's blocks as a file, so that a failed load cannot run into the next record."""

    def __init__(self, source: BinaryIO) -> None:
        self._source = source
        self._left = 0
        self._ended = False
        self.failed = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left and not self._ended:
            size = self._source.read(4)
            if len(size) < 4:
                raise EOFError("the saved variables end too soon")
            self._left = int.from_bytes(size, "big")
            self._ended, self.failed = self._left in (END, FAILED), self._left == FAILED
        if self._ended:
            return 0
        got: int = self._source.readinto(memoryview(buffer)[: self._left])  # type: ignore[attr-defined]
        if not got:
            raise EOFError("the saved variables end too soon")
        self._left -= got
        return got


class _Unpickler(pickle.Unpickler):
    shared: list[Any]  # by variable: its objects that later variables also hold, or its name

    def persistent_load(self, pid: Any) -> Any:
        owner = self.shared[pid[0]]
        if isinstance(owner, str):
            raise ValueError(f"it shares data with {owner}")
        return owner[pid[1]]


def why(error: BaseException) -> str:
    try:
        return str(error)[:100] or type(error).__name__
    except Exception:
        return type(error).__name__


def _load_module_state(header: dict[str, Any], *, early: bool) -> Iterator[list[str]]:
    """Yields each kind that fails, with the reason."""
    for name, text in header.get("modules", {}).items():
        kind = module_state.KINDS.get(name)
        if early == bool(kind and kind.early):
            try:
                module_state.apply(name, pickle.loads(base64.b64decode(text)))
            except Exception as error:
                yield [name, why(error)]


def load(shell: Any, source: BinaryIO) -> list[list[str]]:
    """Bind every variable that loads. Returns the others, each with the reason."""
    header = json.load(_Record(source))
    with contextlib.suppress(OSError):
        os.chdir(header["cwd"])
    for index, path in header["path"]:
        if path not in sys.path:
            sys.path.insert(index, path)
    importlib.invalidate_caches()
    lost = [*header["lost"], *_load_module_state(header, early=True)]
    shared: list[Any] = []
    for name in header["names"]:
        record = _Record(source)
        reader = io.BufferedReader(record)
        unpickler = _Unpickler(reader)
        unpickler.shared = shared
        problem = None
        try:
            shell.user_ns[name], exports = unpickler.load()
        except (Exception, SystemExit) as error:
            problem, exports = why(error), name
        shared.append(exports)
        while record.read(2**16):
            pass
        if problem:
            lost.append([name, "it could not be saved" if record.failed else problem])
    _strings.clear()
    lost += _load_module_state(header, early=False)
    shell.execution_count = header["execution_count"]
    # `setup` has run here too. Its connection works, but is not the one that cells used or bound.
    return [[name, "now as `setup` made it" if name in shell.user_ns else r] for name, r in lost]
