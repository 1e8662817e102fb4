"""The engines that can run a sandbox."""

from __future__ import annotations

from .base import Backend, Ending, Engine, Sandbox

__all__ = ["Backend", "Ending", "Engine", "Sandbox", "create_backend"]


def create_backend(name: str) -> Backend:
    """A backend that is not yet open. Nothing is asked of its engine here."""
    if name in ("auto", "docker"):
        from .docker import DockerBackend

        return DockerBackend()
    raise ValueError(f"backend={name!r} is not known. Use 'auto' or 'docker'.")
