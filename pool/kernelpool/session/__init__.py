"""One conversation: its lifecycle, the execution of its cells, its recovery and its workspace."""

from .recovery.checkpoint import Checkpoint
from .session import LocalSession

__all__ = ["Checkpoint", "LocalSession"]
