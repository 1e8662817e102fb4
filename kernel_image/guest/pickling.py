"""Writes a kernel's variables as a stream. This runs in a fork, so it can disturb nothing.

Each variable is a pickle of its own, so one that fails costs no other. An object that several
variables hold is written with the first, and the rest refer to it there: aliases stay aliases.
"""

from __future__ import annotations

import base64
import datetime
import decimal
import io
import json
import os
import pickle
import sys
import types
from typing import Any, NamedTuple, Protocol

from . import module_state, object_arrays, reducers, revive
from .namespace import user_names

try:
    from cloudpickle import Pickler as _Base  # type: ignore[import-untyped]
except ImportError:  # in such an image, the classes that cells define are among the lost
    from pickle import Pickler as _Base

_BLOCK = 2**22  # the host's store keeps each apart, so a change in a large array costs one
_LARGE = 2**16  # a string this long is worth sharing
_ATOMS = frozenset(
    {type(None), bool, int, float, complex, pickle.PickleBuffer, decimal.Decimal}
    | {object_arrays.Slice}
    | {datetime.date, datetime.datetime, datetime.time, datetime.timedelta}
)
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class Sink(Protocol):
    """Takes the stream, and hears how the work goes."""

    def begin(self, item: int) -> None:
        """Work starts on this variable or kind of module state."""

    def step(self) -> None:
        """The item is getting on, although nothing has been written."""

    def write(self, data: bytes | memoryview) -> None: ...


class _Planned(NamedTuple):
    item: int
    name: str
    value: Any
    lent: list[Any]
    borrowed: dict[int, tuple[int, int]]  # by id: where the object was written


class _Record:
    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        for start in range(0, len(view), _BLOCK):
            block = view[start : start + _BLOCK]
            self._sink.write(len(block).to_bytes(4, "big"))
            self._sink.write(block)

    def end(self) -> None:
        self._sink.write(revive.END.to_bytes(4, "big"))


class _Pickler(_Base):  # type: ignore[misc]
    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)  # which writes an array's memory without a copy

    def reducer_override(self, obj: Any) -> Any:
        if (reduced := reducers.reduce(obj)) is not NotImplemented:
            return reduced
        usual = getattr(super(), "reducer_override", lambda _: NotImplemented)
        return reducers.amend(obj, usual(obj))


class _DryRun(_Pickler):
    """A dry run over one variable, which finds whether it pickles and what it shares."""

    steps = 0

    def __init__(self, owners: dict[int, tuple[int, Any]], sink: Sink) -> None:
        super().__init__(types.SimpleNamespace(write=lambda data: None))
        self.fast = True  # no memo: `persistent_id` cuts the cycles, with less memory
        self._owners = owners
        self._sink = sink
        self._importable: dict[int, Any] = {}
        self.own: dict[int, Any] = {}  # holding them keeps their ids from being used again
        self.borrowed: set[int] = set()

    def persistent_id(self, obj: Any) -> int | None:
        self.steps += 1
        if not self.steps % 256:
            self._sink.step()
        kind = type(obj)
        if kind in _ATOMS or (kind in (str, bytes) and len(obj) < _LARGE):
            return 0
        key = id(obj)
        if key in self.own or key in self._importable:
            return 0
        if key in self._owners:
            self.borrowed.add(key)
            return 0
        # Most small tuples are pickling's own; the first object is the variable itself.
        if kind is not tuple or len(obj) >= 1000 or self.steps == 1:
            (self._importable if _needs_no_identity(obj) else self.own)[key] = obj
        return 0 if kind in (str, bytes) else None


def _needs_no_identity(obj: Any) -> bool:
    """Sharing these would only make one variable's failure another's."""
    if issubclass(type(obj), _NAMED):
        return getattr(obj, "__module__", None) != "__main__"
    return type(obj).__module__ in ("numpy.dtypes", "zoneinfo", "datetime")


class _Borrower(_Pickler):
    borrowed: dict[int, tuple[int, int]]

    def persistent_id(self, obj: Any) -> Any:
        return self.borrowed.get(id(obj))


def _module_state(sink: Sink, left_out: dict[int, str], lost: list[list[str]]) -> dict[str, str]:
    saved = {}
    for item, name in enumerate(module_state.KINDS):
        if item in left_out:
            lost.append([name, left_out[item]])
            continue
        sink.begin(item)
        try:
            if changes := module_state.changes(name):
                _Pickler(file := io.BytesIO()).dump(changes)
                saved[name] = base64.b64encode(file.getvalue()).decode()
        except Exception as error:
            lost.append([name, revive.why(error)])
    return saved


def _plan(
    shell: Any, sink: Sink, left_out: dict[int, str], lost: list[list[str]]
) -> list[_Planned]:
    plan: list[_Planned] = []
    owners: dict[int, tuple[int, Any]] = {}
    locations: dict[int, tuple[int, int]] = {}
    # Modules, classes and functions go first, so that no instance takes its class down with it.
    ordered = sorted(user_names(shell), key=lambda pair: not issubclass(type(pair[1]), _NAMED))
    variables = dict(enumerate(ordered, len(module_state.KINDS)))
    # By value, as another name for it would fail in the same way.
    reasons = {id(variables[item][1]): why for item, why in left_out.items() if item in variables}
    for item, (name, value) in variables.items():
        if id(value) in reasons:
            lost.append([name, reasons[id(value)]])
            continue
        sink.begin(item)
        dry_run = _DryRun(owners, sink)
        try:
            dry_run.dump(value)
        except MemoryError:
            raise
        except BaseException as error:
            lost.append([name, revive.why(error)])
            continue
        for key in dry_run.borrowed - locations.keys():
            owner, obj = owners[key]
            locations[key] = (owner, len(plan[owner].lent))
            plan[owner].lent.append(obj)
        if item + 1 in variables:
            owners.update((key, (len(plan), obj)) for key, obj in dry_run.own.items())
        borrowed = {key: locations[key] for key in dry_run.borrowed}
        plan.append(_Planned(item, name, value, [], borrowed))
    return plan


def dump(shell: Any, sink: Sink, left_out: dict[int, str]) -> None:
    """`left_out` has the reason for each item that an earlier attempt died of."""
    lost: list[list[str]] = []
    modules = _module_state(sink, left_out, lost)
    plan = _plan(shell, sink, left_out, lost)
    try:
        cwd = os.getcwd()
    except OSError:
        cwd = "."
    header = {
        "names": [planned.name for planned in plan],
        "lost": lost,
        "cwd": cwd,
        "path": [[i, p] for i, p in enumerate(sys.path) if p not in shell.first_path],
        "execution_count": shell.execution_count,
        "modules": modules,
    }
    record = _Record(sink)
    record.write(json.dumps(header, default=str).encode())
    record.end()
    for planned in plan:
        sink.begin(planned.item)
        pickler = (_Borrower if planned.borrowed else _Pickler)(record)
        pickler.borrowed = planned.borrowed
        pickler.dump((planned.value, planned.lent))
        record.end()
