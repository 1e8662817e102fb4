"""The stock of warm sandboxes, the queue for sessions, and the leases."""

from .pool import AsyncPool

__all__ = ["AsyncPool"]
