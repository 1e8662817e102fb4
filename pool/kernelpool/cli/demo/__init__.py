"""kernelpool demo"""

from __future__ import annotations

from ..settings import LEASES, LIMITS, STORE, Chosen, takes_settings

_FOR_CELLS = ["on_timeout", "preload", "setup", "env", "mounts", "allow_hosts"]


@takes_settings(without=[LIMITS, LEASES, STORE, *_FOR_CELLS])
def demo(settings: Chosen) -> None:
    """Watch a conversation analyse real data, survive two failures, and stay private."""
    from .story import tell

    tell(settings.pool)
