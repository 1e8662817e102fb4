"""How to pickle what cells define, where cloudpickle's way would be wrong or tied to one Python.

Each function returns a value for `reducer_override`, made of calls to `revive`.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import enum
import functools
import importlib.util
import inspect
import io
import linecache
import marshal
import sys
import types
import typing
from typing import Any

from . import arrays, revive

_CACHED = type(functools.lru_cache(id))
_DISPATCHER = typing.cast(Any, functools.singledispatch(id)).__code__
_FUNCTION_STATE = "defaults kwdefaults dict annotations qualname module doc"
_DATACLASS_OPTIONS = ("init", "repr", "eq", "order", "unsafe_hash", "frozen")
_FIELD_OPTIONS = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")
_MADE_BY_PYTHON = {
    f"__{name}__"
    for name in (
        *("dict", "weakref", "match_args", "dataclass_fields", "dataclass_params", "orig_bases"),
        *("annotate", "annotate_func", "annotations_cache"),
    )
}
_MADE_BY_NAMEDTUPLE = set(vars(collections.namedtuple("Empty", ())))
# A copy of one of these would be cut off from its module: after `from random import randint`,
# `random.seed()` must still steer it.
_ONE_OF_A_KIND = {
    "dataclasses": (
        *("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY"),
        *("_FIELD", "_FIELD_CLASSVAR", "_FIELD_INITVAR"),
    ),
    "matplotlib": ("rcParams",),
    "numpy.random.mtrand": ("_rand",),
    "os": ("environ",),
    "random": ("_inst",),
}


def reduce(obj: Any) -> Any:
    kind = type(obj)
    if _is_cell_function(obj):
        # cloudpickle would freeze the globals that it sees.
        state = {f"__{name}__": getattr(obj, f"__{name}__") for name in _FUNCTION_STATE.split()}
        made = (obj.__code__, obj.__name__, obj.__closure__)
        return revive.function, made, state, None, None, revive.fill
    if kind is types.CellType:
        contents = None
        with contextlib.suppress(ValueError):
            contents = {"cell_contents": obj.cell_contents}
        return revive.cell, (), contents, None, None, revive.fill
    if kind is types.CodeType:
        return revive.code, _describe(obj)
    for name in _ONE_OF_A_KIND.get(kind.__module__, ()):
        if getattr(sys.modules[kind.__module__], name, None) is obj:
            return getattr, (sys.modules[kind.__module__], name)
    if kind is _CACHED and obj.__module__ == "__main__":
        return revive.cached, (obj.__wrapped__, obj.cache_parameters())
    if kind is functools.cached_property:  # which holds a lock before Python 3.12
        return kind, (obj.func,), {"attrname": obj.attrname}
    if kind is types.FunctionType and obj.__code__ is _DISPATCHER and obj.__module__ == "__main__":
        named = (dict(obj.registry), {"__qualname__": obj.__qualname__})
        made_from = (obj.__wrapped__,)
        return functools.singledispatch, made_from, named, None, None, revive.fill_dispatcher
    if kind is typing.NewType and obj.__module__ == "__main__":
        return kind, (obj.__name__, obj.__supertype__), {"__module__": "__main__"}
    if kind is type and obj.__module__ == "__main__":
        return _reduce_class(obj)
    if issubclass(kind, types.ModuleType) and sys.modules.get(package := obj.__name__) is obj:
        inside = (name for name in list(sys.modules) if name.startswith(package + "."))
        return revive.module, (package, [name for name in inside if "._" not in name])
    if issubclass(kind, io.IOBase) and kind.__module__ == "_io":
        return _reduce_file(obj)
    return arrays.reduce(obj)


def amend(obj: Any, reduced: Any) -> Any:
    """Add what cloudpickle leaves out: what an enum's `__init__` gave its members."""
    if not issubclass(type(obj), enum.EnumMeta) or reduced is NotImplemented or len(reduced) != 6:
        return reduced
    make, arguments, state, _, _, setter = reduced
    members = {
        name: {key: value for key, value in vars(member).items() if key[:1] + key[-1:] != "__"}
        for name, member in obj.__members__.items()
    }
    return make, arguments, (setter, state, members), None, None, revive.fill_enum


def _is_cell_function(obj: Any) -> bool:
    return type(obj) is types.FunctionType and obj.__globals__ is vars(sys.modules["__main__"])


def _source(code: types.CodeType) -> str | None:
    """A cell's text, which IPython keeps in linecache with no modification time."""
    entry: Any = linecache.cache.get(code.co_filename, ())
    return "".join(entry[2]) if len(entry) == 4 and entry[1] is None else None


def _describe(code: types.CodeType) -> tuple[Any, ...]:
    source, mark, nth = _source(code), revive.signature(code), 0
    if source and code.co_name == "<lambda>":
        twins = revive.alike(source, code.co_filename, mark)
        body = (code.co_code, code.co_consts, code.co_names)
        same = (i for i, c in enumerate(twins) if (c.co_code, c.co_consts, c.co_names) == body)
        nth = next(same, 0 if len(twins) == 1 else len(twins))
    return importlib.util.MAGIC_NUMBER, marshal.dumps(code), code.co_filename, source, mark, nth


def _is_generated(name: str, value: Any) -> bool:
    if not (name.startswith("__") and isinstance(value, types.FunctionType)):
        return name in _MADE_BY_PYTHON or (name == "__hash__" and value is None)
    code = getattr(inspect.unwrap(value), "__code__", value.__code__)
    return name in _MADE_BY_PYTHON or code.co_filename in ("<string>", dataclasses.__file__)


def _reduce_class(cls: Any) -> Any:
    own = {name: value for name, value in vars(cls).items() if not _is_generated(name, value)}
    own |= {"__qualname__": cls.__qualname__, "__annotations__": inspect.get_annotations(cls)}
    if cls.__bases__ == (tuple,) and "_field_defaults" in own:
        made = (cls.__name__, list(cls._fields), list(cls._field_defaults.values()))
        written = {
            name: value
            for name, value in own.items()
            if name not in cls._fields
            if name not in _MADE_BY_NAMEDTUPLE or name == "__doc__" or _is_cell_function(value)
        }
        return revive.named_tuple, made, written, None, None, revive.fill
    if "__dataclass_params__" in vars(cls) and not {"__slots__", "__orig_bases__"} & set(vars(cls)):
        fields = {
            field.name: {"metadata": dict(field.metadata)}
            | {
                name: value
                for name in _FIELD_OPTIONS
                if (value := getattr(field, name)) is not dataclasses.MISSING
            }
            for field in dataclasses.fields(cls)
            if field.name in own["__annotations__"]
        }
        options = {name: getattr(cls.__dataclass_params__, name) for name in _DATACLASS_OPTIONS}
        state = (own, fields, options)
        return (
            revive.bare_class,
            (cls.__name__, cls.__bases__),
            state,
            None,
            None,
            revive.fill_dataclass,
        )
    return NotImplemented


def _reduce_file(file: Any) -> Any:
    if file.closed:
        return revive.closed_file, ()
    if isinstance(file, io.StringIO | io.BytesIO):
        return NotImplemented
    for name in ("stdout", "stderr"):
        if file is revive.stream(name):
            return revive.stream, (name,)
    raise TypeError("an open file")
