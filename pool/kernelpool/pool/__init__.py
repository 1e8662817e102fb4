"""The warm sandboxes, the queue for a slot, the leases, and when sessions sleep."""

from ..groups import Group
from .pool import LocalPool

__all__ = ["Group", "LocalPool"]
