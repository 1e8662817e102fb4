"""The seccomp and AppArmor profiles that ship with the package."""

from __future__ import annotations

import functools
import json
from pathlib import Path

_FOLDER = Path(__file__).parent.parent / "seccomp"

SECCOMP_FILE = _FOLDER / "kernelpool.json"
APPARMOR_FILE = _FOLDER / "kernelpool.apparmor"
APPARMOR_NAME = "kernelpool"


@functools.cache
def seccomp_profile() -> str:
    """The allowlist as compact JSON, since an engine stores a copy with every container."""
    profile = json.loads(SECCOMP_FILE.read_bytes())
    for rule in profile["syscalls"]:
        del rule["comment"]
    return json.dumps(profile, separators=(",", ":"))
