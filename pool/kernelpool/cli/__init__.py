"""The `kernelpool` command. commands.py lists what it can do."""

from .app import main

__all__ = ["main"]
