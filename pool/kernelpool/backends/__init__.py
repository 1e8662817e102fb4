"""The engines that can run a sandbox."""

from __future__ import annotations

import sys

from ..errors import BackendError
from .base import Backend, Ending, Engine, Sandbox

__all__ = ["Backend", "Ending", "Engine", "Sandbox", "create_backend"]


def create_backend(name: str) -> Backend:
    """A backend that is not yet open. Nothing is asked of its engine here."""
    if sys.platform == "win32":
        raise BackendError(
            "A pool cannot run on Windows itself. Install and run kernelpool inside WSL 2 "
            "(`wsl --install`). A Windows program can then reach `kernelpool serve` there with "
            "kernelpool.connect()."
        )
    if name in ("auto", "podman"):
        from .choice import FoundBackend

        return FoundBackend(name)
    if name == "oci":
        from .choice import embedded

        return embedded()
    if name == "docker":
        from .docker import DockerBackend

        return DockerBackend()
    if name == "kubernetes":
        from .kubernetes import create

        return create()
    raise ValueError(
        f"backend={name!r} is not known. Use 'auto', 'docker', 'podman', 'oci' or 'kubernetes'."
    )
