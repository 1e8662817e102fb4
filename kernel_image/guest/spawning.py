"""Lets multiprocessing's "spawn" and "forkserver" run what cells define.

Their children import the main script again, and a kernel has none. A pool would then replace its
failing workers for ever.
"""

from __future__ import annotations

import contextlib
import os
import sys
import types
from typing import Any

# A child runs these as it unpickles its instructions. It cannot import the guest.
_PREPARE = """
import multiprocessing.spawn, pickle, sys
multiprocessing.spawn.prepare(data)
main = sys.modules["__mp_main__"] = sys.modules["__main__"] = type(sys)("__mp_main__")
"""
_RUN_SCRIPT = "main.__file__ = path; exec(compile(source, path, 'exec'), vars(main))"
_DEFINE = "vars(main).update(pickle.loads(definitions))"


class _InChild:
    def __init__(self, code: str, **names: object) -> None:
        self._arguments = (_PREPARE + code, names)

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, self._arguments


def _definitions(namespace: dict[str, Any]) -> bytes:
    """The functions and classes of the cells, with the variables that they use."""
    import cloudpickle  # type: ignore[import-untyped]

    portable = {}
    for name, value in list(namespace.items()):
        if isinstance(value, types.FunctionType | type) and value.__module__ == "__main__":
            with contextlib.suppress(Exception):  # the child says so, if it needs this one
                cloudpickle.dumps(value)
                portable[name] = value
    return bytes(cloudpickle.dumps(portable))


def adapt(spawn: Any) -> None:
    """`spawn` is multiprocessing.spawn."""
    ordinary = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        data: dict[str, Any] = ordinary(name)
        # A child's name for it. multiprocessing may have been imported before the shell made it.
        main = sys.modules["__mp_main__"] = sys.modules["__main__"]
        namespace = vars(main)
        path = data.get("init_main_from_path")
        if "init_main_from_name" in data or (path and os.path.exists(path)):
            return data  # under %run
        if data.pop("init_main_from_path", None):
            # `kernelpool run` gives a script as a cell, and its name as __file__.
            step = _InChild(_RUN_SCRIPT, data=data, path=path, source=namespace["_ih"][-1])
        else:
            try:
                step = _InChild(_DEFINE, data=data, definitions=_definitions(namespace))
            except ImportError:  # the image has no cloudpickle
                return data
        return data | {"kernelpool": step}

    spawn.get_preparation_data = get_preparation_data
