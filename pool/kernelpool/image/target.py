"""The interpreter that wheels must suit: the base's, which may be nothing like the host's."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from ..errors import BackendError

# Run by the base's interpreter. Old ones must get through it, to be told that they are too old.
PROBE = """
import json, os, platform, subprocess, sys, sysconfig
try:
    libc = os.confstr("CS_GNU_LIBC_VERSION")
except (OSError, ValueError):
    libc = None
if not libc:
    loader = "/lib/ld-musl-%s.so.1" % platform.machine()
    banner = subprocess.Popen([loader], stderr=subprocess.PIPE).communicate()[1].decode()
    libc = "musl " + banner.split("Version")[1].split()[0]
print(json.dumps({
    "executable": sys.executable,
    "abiflags": getattr(sys, "abiflags", ""),
    "libc": libc,
    "markers": {
        "implementation_name": platform.python_implementation().lower(),
        "implementation_version": platform.python_version(),
        "os_name": os.name,
        "platform_machine": platform.machine(),
        "platform_python_implementation": platform.python_implementation(),
        "platform_release": platform.release(),
        "platform_system": platform.system(),
        "platform_version": platform.version(),
        "python_full_version": platform.python_version(),
        "python_version": "%d.%d" % sys.version_info[:2],
        "sys_platform": sys.platform,
    },
}))
"""

_OLD_MANYLINUX = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


@dataclass(frozen=True)
class Target:
    executable: str
    abiflags: str
    libc: str
    """Such as "glibc 2.36" or "musl 1.2.5"."""
    markers: dict[str, str]
    """The values of the environment markers, by their names in requirements."""

    @classmethod
    def from_probe(cls, output: str, base: str) -> Target:
        try:
            target = cls(**json.loads(output.splitlines()[-1]))
        except (IndexError, TypeError, ValueError):
            raise BackendError(
                f"The python of the base {base} printed {output[-200:]!r} when asked to describe "
                "itself. Choose a base with CPython 3.10 or later."
            ) from None
        kind = target.markers["platform_python_implementation"]
        if kind != "CPython" or _numbers(target.python) < (3, 10):
            raise BackendError(
                f"The base {base} has {kind} {target.python}. "
                "Choose a base with CPython 3.10 or later."
            )
        return target

    @property
    def python(self) -> str:
        return self.markers["python_version"]

    @property
    def release(self) -> str:
        """The full version without a suffix such as "rc1", which pip's options refuse."""
        return re.split(r"[^\d.]", self.markers["python_full_version"])[0]

    @property
    def abi(self) -> str:
        return f"cp{self.python.replace('.', '')}{self.abiflags}"

    @property
    def platforms(self) -> list[str]:
        """Wheel platform tags, best first. pip does not infer the older ones from the newest."""
        name, version = self.libc.split()
        major, newest = _numbers(version)
        family = "musllinux" if name == "musl" else "manylinux"
        tags = []
        for minor in range(newest, -1, -1):
            tags.append(f"{family}_{major}_{minor}")
            if family == "manylinux" and minor in _OLD_MANYLINUX:
                tags.append(_OLD_MANYLINUX[minor])
        return [f"{tag}_{self.markers['platform_machine']}" for tag in (*tags, "linux")]

    def __str__(self) -> str:
        return f"Python {self.python} on {self.markers['platform_machine']} with {self.libc}"


def _numbers(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)
