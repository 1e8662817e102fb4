"""Where keyed sessions outlast their sandboxes and their pool. See docs/reference/store.md."""

from .record import Record, Store

__all__ = ["Record", "Store"]
