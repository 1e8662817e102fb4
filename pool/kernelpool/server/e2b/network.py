"""E2B's network options. A sandbox reaches its profile's `allow_hosts` and nothing else, so an
option is accepted where that is what it asks for."""

from __future__ import annotations

from typing import Any

from pydantic import BaseModel

from ...allowlist import WEB_PORTS, Allowlist
from ...config import Settings
from .errors import unsupported

_ADVICE = (
    "Hosts are the operator's to allow: name as the template a profile whose allow_hosts are "
    "the ones that you want, or change --allow-hosts."
)


class Network(BaseModel, extra="allow"):
    allowOut: list[str] | None = None
    denyOut: list[str] | None = None
    allowPublicTraffic: bool | None = None  # no port is open to anyone, whatever this says
    allow_internet_access: bool | None = None

    def check(self, settings: Settings) -> None:
        for name, value in (self.model_extra or {}).items():
            if value:
                raise unsupported(f"the network option {name:.40}", "Leave it out.")
        allowed, wanted = Allowlist(settings.allow_hosts), self.allowOut or []
        for host in wanted:
            if not (host in allowed.entries or any(allowed.allows(host, p) for p in WEB_PORTS)):
                raise unsupported(f"allow_out={host!r:.100} here", _ADVICE)
        # As on E2B, a host that is allowed stays so, whatever is denied.
        others = [entry for entry in allowed.entries if entry not in wanted]
        if others and (self.denyOut or self.allow_internet_access is False):
            raise unsupported(f"denying traffic in a sandbox that may reach {others[0]}", _ADVICE)

    def described(self) -> dict[str, Any]:
        return self.model_dump(
            include={"allowOut", "denyOut", "allowPublicTraffic"}, exclude_none=True
        )
