"""Where keyed sessions outlast their sandboxes and their pool. docs/store.md has the format."""

from .record import Record, Store

__all__ = ["Record", "Store"]
