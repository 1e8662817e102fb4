"""Where keyed sessions outlast their sandboxes and their pool. See docs/reference/store.md."""

from .record import Record, Store, create_storage

__all__ = ["Record", "Store", "create_storage"]
