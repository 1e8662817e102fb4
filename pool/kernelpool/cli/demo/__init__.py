"""kernelpool demo"""

from __future__ import annotations

from ..settings import LEASES, LIMITS, STORE, Chosen, takes_settings


@takes_settings(without=[LIMITS, LEASES, STORE, "on_timeout", "preload", "setup", "env", "mounts"])
def demo(settings: Chosen) -> None:
    """Watch a conversation analyse real data, survive two failures, and stay private."""
    from .story import tell

    tell(settings.pool)
