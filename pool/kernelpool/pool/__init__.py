"""The warm sandboxes, the queue for a slot, the leases, and when sessions sleep."""

from .pool import LocalPool

__all__ = ["LocalPool"]
