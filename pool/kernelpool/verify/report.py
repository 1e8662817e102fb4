"""What a verification found."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

State = Literal["holds", "open", "waived", "unproven"]
Verdict = tuple[State, str]


@dataclass(frozen=True)
class Finding:
    wall: str  # the restriction's name; `wall` and `walls` are the keys of `verify --json`
    state: State
    evidence: str


@dataclass(frozen=True)
class Report:
    walls: list[Finding]
    host: dict[str, str]
    advice: list[str]  # the layers that this host could add

    @property
    def ok(self) -> bool:
        """A restriction that could not be tested is not taken on trust."""
        return not (self.named("open") or self.named("unproven"))

    def named(self, state: State) -> list[str]:
        return [finding.wall for finding in self.walls if finding.state == state]

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok} | asdict(self)
