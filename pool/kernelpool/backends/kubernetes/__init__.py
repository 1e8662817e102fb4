"""Sandboxes as the pods of a Kubernetes cluster."""

from __future__ import annotations

import importlib.util

from ...errors import BackendError, install_command
from ..base import Backend

__all__ = ["create"]


def create() -> Backend:
    if not all(map(importlib.util.find_spec, ("aiohttp", "kubernetes_asyncio"))):
        command = install_command("kubernetes")
        raise BackendError(f"The kubernetes backend needs its extra: {command}")
    from .backend import KubernetesBackend

    return KubernetesBackend()
