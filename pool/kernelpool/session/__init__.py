"""One conversation: the order of its cells, their deadlines, and the replacement of its sandbox."""

from .checkpoint import Checkpoint
from .session import AsyncSession

__all__ = ["AsyncSession", "Checkpoint"]
