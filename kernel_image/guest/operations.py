"""What the pool asks of a kernel besides cells. None of it shows in the user's namespace."""

from __future__ import annotations

import importlib
from typing import Any

# Imported when first asked for: most kernels never take a checkpoint.
_MODULES = {
    "prepare": "warmup",
    "packages": "inventory",
    "variables": "namespace",
    "scale": "pictures",
    "baseline": "module_state",
    "environment": "module_state",
    "checkpoint": "checkpoints",
    "restore": "checkpoints",
}


def perform(shell: Any, request: dict[str, Any]) -> dict[str, Any]:
    try:
        name = request.pop("op")
        module = importlib.import_module(f".{_MODULES[name]}", __package__)
        return {"status": "ok", **getattr(module, name)(shell, **request)}
    except BaseException as error:
        return {"status": "error", "ename": type(error).__name__, "evalue": str(error)}
