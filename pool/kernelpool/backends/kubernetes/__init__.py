"""Sandboxes as the pods of a Kubernetes cluster."""

from __future__ import annotations

import importlib.util
import shlex
import sys

from ...errors import BackendError
from ..base import Backend

__all__ = ["create"]


def create() -> Backend:
    if not all(map(importlib.util.find_spec, ("aiohttp", "kubernetes_asyncio"))):
        command = f'{shlex.quote(sys.executable)} -m pip install "kernelpool[kubernetes]"'
        raise BackendError(f"The kubernetes backend needs its extra: {command}")
    from .backend import KubernetesBackend

    return KubernetesBackend()
