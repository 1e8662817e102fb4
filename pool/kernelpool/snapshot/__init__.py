"""The startup snapshot: sandboxes begin as copies of a booted kernel (docs/reference/snapshot.md).

`starter` decides for a pool, by the rules in `recipe`. `making` runs the template and the
self-test, and `cache` keeps the files.
"""

from .cache import prune
from .starter import Starter

__all__ = ["Starter", "prune"]
