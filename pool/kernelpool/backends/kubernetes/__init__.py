"""Sandboxes as the pods of a Kubernetes cluster."""

from __future__ import annotations

import importlib.util

from ...errors import BackendError
from ..base import Backend

__all__ = ["create"]


def create() -> Backend:
    if not all(map(importlib.util.find_spec, ("aiohttp", "kubernetes_asyncio"))):
        raise BackendError(
            'The kubernetes backend needs its extra: pip install "kernelpool[kubernetes]"'
        )
    from .backend import KubernetesBackend

    return KubernetesBackend()
