"""Whose a lease is. The service has a group for each tenant, and any other pool has just one."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from .errors import ProfileNotAllowed

DEFAULT_PROFILE = "default"  # the pool's own settings


@dataclass(eq=False)
class Group:
    """After a change to its limits, `LocalPool.set_groups` must be called again."""

    name: str = ""
    max_sessions: int | None = None
    profiles: Collection[str] | None = None  # those it may use beside the default; None for all
    max_timeout: float | None = None
    # The pool keeps these up to date.
    leased: int = field(default=0, init=False)
    memory: int = field(default=0, init=False)  # the sum of its leases' limits
    waiting: int = field(default=0, init=False)  # for a slot, or with one for a sandbox

    @property
    def is_full(self) -> bool:
        return self.max_sessions is not None and self.leased >= self.max_sessions

    def cap_timeout(self, seconds: float) -> float:
        return min(seconds, self.max_timeout or seconds)

    def allows(self, profile: str) -> bool:
        return profile == DEFAULT_PROFILE or self.profiles is None or profile in self.profiles

    def check_allows(self, profile: str) -> None:
        if not self.allows(profile):
            allowed = ", ".join([DEFAULT_PROFILE, *sorted(self.profiles or ())])
            raise ProfileNotAllowed(
                f"The tenant {self.name!r} may not use the profile {profile!r}. "
                f"It may use: {allowed}."
            )


class Groups:
    """The groups of one pool."""

    def __init__(self) -> None:
        self.default = Group()
        self.several = False
        self.of_key: Callable[[str], Group | None] = lambda _: None

    def owner_of(self, key: str | None) -> Group:
        return (key is not None and self.of_key(key)) or self.default
