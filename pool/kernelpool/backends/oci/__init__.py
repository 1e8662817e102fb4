"""Sandboxes with no daemon: runc, crun or runsc, driven directly."""

from .backend import OciBackend

__all__ = ["OciBackend"]
