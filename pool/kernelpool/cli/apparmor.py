"""kernelpool apparmor"""

from __future__ import annotations

from ..backends.profiles import APPARMOR_FILE


def apparmor() -> None:
    """Print the AppArmor profile for sandboxes.

    Load it on the engine's host, for now and for every boot. Pools opened afterwards use it.

    \b
    kernelpool apparmor | sudo tee /etc/apparmor.d/kernelpool >/dev/null
    sudo apparmor_parser --replace /etc/apparmor.d/kernelpool
    """
    print(APPARMOR_FILE.read_text("utf-8"), end="")
