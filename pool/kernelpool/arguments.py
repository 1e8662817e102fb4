"""What a caller says about one cell, or one lease."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .config import check_code, check_environment, check_profile_name, check_seconds
from .groups import DEFAULT_PROFILE
from .limits import KIB, format_size

MAX_METADATA = 256 * KIB


@dataclass(slots=True)
class CellArguments:
    """They are checked as this is made, so that a bad one costs no sandbox and no request."""

    code: str
    timeout: float | None = None
    structured: bool = False

    def __post_init__(self) -> None:
        self.code = check_code(self.code)
        if self.timeout is not None:
            self.timeout = check_seconds("timeout", self.timeout)
        if not isinstance(self.structured, bool):
            raise TypeError(f"structured must be True or False, not {self.structured!r:.60}.")


@dataclass(frozen=True)
class LeaseArguments:
    """None is what the caller left out. No message repeats a value of `env` or `metadata`."""

    profile: str | None = None
    env: Mapping[str, str] | None = field(default=None, repr=False)
    metadata: Mapping[str, str] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.profile is not None:
            check_profile_name(self.profile)
        if self.env is not None:
            object.__setattr__(self, "env", check_environment(self.env))
        if self.metadata is not None:
            object.__setattr__(self, "metadata", _metadata(self.metadata))

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def check_agrees(self, existing: LeaseArguments) -> None:
        """For a key that has a session, which was leased with `existing`."""
        profile = existing.profile or DEFAULT_PROFILE
        for name, value in self.given().items():
            if value != (profile if name == "profile" else getattr(existing, name) or {}):
                what = f"the profile {profile!r}, not {value!r}"
                raise ValueError(
                    f"This key has a session with {what if name == 'profile' else f'other {name}'}."
                    f" Leave {name} out to get that session, or close it first."
                )


def _metadata(metadata: object) -> dict[str, str]:
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for pair in metadata.items() for text in pair
    ):
        raise ValueError("metadata must map text to text.")
    if sum(len(name) + len(value) for name, value in metadata.items()) > MAX_METADATA:
        raise ValueError(f"metadata is larger than {format_size(MAX_METADATA)}.")
    return dict(metadata)
