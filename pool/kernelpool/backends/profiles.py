"""The seccomp and AppArmor profiles that ship with the package."""

from __future__ import annotations

import functools
import json
from pathlib import Path

from .. import kernel_image

_FOLDER = Path(kernel_image.__path__[0]).with_name("seccomp")  # in a checkout and in a wheel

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
