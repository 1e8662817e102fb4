"""Sandboxes as Docker containers."""

from .backend import DockerBackend
from .client import connect

__all__ = ["DockerBackend", "connect"]
