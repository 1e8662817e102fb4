"""Writes a kernel's variables as a stream. This runs in a fork, so it can disturb nothing.

Each variable is a pickle of its own, so one that fails costs no other. An object that several
variables hold is written with the first, and the rest refer to it there: aliases stay aliases.
"""

from __future__ import annotations

import contextlib
import datetime
import decimal
import json
import os
import pickle
import signal
import sys
import types
from collections.abc import Iterator
from typing import Any, BinaryIO

from . import reducers, revive
from .namespace import user_names

try:
    from cloudpickle import Pickler as _Base  # type: ignore[import-untyped]
except ImportError:  # in such an image, the classes that cells define are among the lost
    from pickle import Pickler as _Base

STALL_SECONDS = 2.0

_BLOCK = 2**30
_LARGE = 2**16  # a string this long is worth sharing
_ATOMS = frozenset(
    {type(None), bool, int, float, complex, pickle.PickleBuffer, decimal.Decimal}
    | {datetime.date, datetime.datetime, datetime.time, datetime.timedelta}
)
_NAMED = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)


class _Record:
    def __init__(self, sink: BinaryIO) -> None:
        self._sink = sink

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        for start in range(0, len(view), _BLOCK):
            block = view[start : start + _BLOCK]
            self._sink.write(len(block).to_bytes(4, "big"))
            self._sink.write(block)

    def end(self, marker: int) -> None:
        self._sink.write(marker.to_bytes(4, "big"))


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

    def __init__(self, owners: dict[int, tuple[int, Any]]) -> None:
        super().__init__(types.SimpleNamespace(write=lambda data: None))
        self.fast = True  # no memo: `persistent_id` cuts the cycles, with less memory
        self._owners = owners
        self._importable: dict[int, Any] = {}
        self.own: dict[int, Any] = {}  # holding them keeps their ids from being used again
        self.borrowed: set[int] = set()

    def persistent_id(self, obj: Any) -> int | None:
        self.steps += 1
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


@contextlib.contextmanager
def _unless_stalled(dry_run: _DryRun) -> Iterator[None]:
    seen = -1

    def check(*_: object) -> None:
        nonlocal seen
        if dry_run.steps == seen:
            raise TimeoutError("pickling it did not end")
        seen = dry_run.steps

    signal.signal(signal.SIGALRM, check)
    signal.setitimer(signal.ITIMER_REAL, STALL_SECONDS, STALL_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _plan(shell: Any) -> tuple[list[tuple[str, Any, list[Any], dict[int, Any]]], list[list[str]]]:
    """For each variable that pickles: its name, value, what it lends and what it borrows."""
    plan: list[tuple[str, Any, list[Any], dict[int, Any]]] = []
    lost = []
    owners: dict[int, tuple[int, Any]] = {}
    locations: dict[int, tuple[int, int]] = {}
    # Modules, classes and functions go first, so that no instance takes its class down with it.
    variables = sorted(user_names(shell), key=lambda pair: not issubclass(type(pair[1]), _NAMED))
    for position, (name, value) in enumerate(variables, 1):
        dry_run = _DryRun(owners)
        try:
            with _unless_stalled(dry_run):
                dry_run.dump(value)
        except BaseException as error:
            lost.append([name, revive.why(error)])
            continue
        for key in dry_run.borrowed - locations.keys():
            owner, obj = owners[key]
            locations[key] = (owner, len(plan[owner][2]))
            plan[owner][2].append(obj)
        if position < len(variables):
            owners.update((key, (len(plan), obj)) for key, obj in dry_run.own.items())
        # The id of each object that it borrows, and where that was written.
        plan.append((name, value, [], {key: locations[key] for key in dry_run.borrowed}))
    return plan, lost


def dump(shell: Any, sink: BinaryIO) -> None:
    plan, lost = _plan(shell)
    try:
        cwd = os.getcwd()
    except OSError:
        cwd = "."
    header = {
        "names": [name for name, *_ in plan],
        "lost": lost,
        "cwd": cwd,
        "path": [[i, p] for i, p in enumerate(sys.path) if p not in shell.first_path],
        "execution_count": shell.execution_count,
    }
    record = _Record(sink)
    record.write(json.dumps(header, default=str).encode())
    record.end(revive.END)
    for _, value, lent, borrowed in plan:
        pickler = (_Borrower if borrowed else _Pickler)(record)
        pickler.borrowed = borrowed
        try:
            pickler.dump((value, lent))
        except ConnectionError:
            raise
        except Exception:
            record.end(revive.FAILED)
        else:
            record.end(revive.END)
