"""kernelpool demo"""

from __future__ import annotations

from ...config import LEASES, LIMITS, STORE
from ..settings import CommandSettings, takes_settings

_FOR_CELLS = ["on_timeout", "preload", "setup", "env", "mounts", "allow_hosts"]


@takes_settings(without=[LIMITS, LEASES, STORE, *_FOR_CELLS])
def demo(settings: CommandSettings) -> None:
    """Watch a conversation analyse real data, survive two failures, and stay private."""
    from .steps import run_demo

    run_demo(settings.pool)
