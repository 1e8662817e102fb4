"""Platforms, as engines and registries name them: linux/amd64."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from typing import Any

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm", "arm64/v8": "arm64"}
_SUPPORTED = ("linux/amd64", "linux/arm64")


def of_machine(name: str) -> str:
    """`name` is uname's, which Docker reports, or Go's, which Podman does."""
    return f"linux/{_ARCHITECTURES.get(name, name)}"


def of_host() -> str:
    return of_machine(platform.machine())


def of_image(inspected: Mapping[str, Any]) -> str:
    return of_machine(inspected.get("Architecture") or "unknown")


def check(given: str | None) -> str | None:
    if given is None:
        return None
    if (found := of_machine(given.removeprefix("linux/"))) not in _SUPPORTED:
        raise ValueError(f"--platform is {given!r}. Give one of {' and '.join(_SUPPORTED)}.")
    return found
