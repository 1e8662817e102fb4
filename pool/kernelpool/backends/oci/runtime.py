"""Finds the OCI runtime, and what it can do."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ...errors import BackendError

NAMES = ("runc", "crun", "runsc")
INSTALL = "sudo apt install runc, or sudo dnf install crun"

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PASSED_ON = ("HOME", "LANG", "LD_LIBRARY_PATH", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")


@dataclass(frozen=True)
class Runtime:
    path: str
    kind: str  # one of NAMES
    version: str
    seccomp: bool  # or its equal

    @property
    def gvisor(self) -> bool:
        return self.kind == "runsc"

    def command(self, *, systemd: bool, writable_root: bool = False) -> list[str]:
        flags = ["--systemd-cgroup"] * systemd
        if self.gvisor:
            flags.append("--network=none")
            # Since 2023 it keeps what is written to the root to itself, unless told otherwise.
            if writable_root and "overlay2" in _ask(self.path, "flags"):
                flags.append("--overlay2=none")
        return [self.path, *flags]


def environment() -> dict[str, str]:
    """For a runtime. It acts on others, such as NOTIFY_SOCKET, whose socket it would mount."""
    found = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    session = f"/run/user/{os.geteuid()}"
    if not os.access(found.get("XDG_RUNTIME_DIR", ""), os.W_OK) and os.path.isdir(session):
        found["XDG_RUNTIME_DIR"] = session  # as under cron, or after `su`
        found.pop("DBUS_SESSION_BUS_ADDRESS", None)
    # Debian keeps runc in /usr/sbin, which is not on a user's PATH.
    return found | {"PATH": f"{os.environ.get('PATH') or _SYSTEM_PATH}:{_SYSTEM_PATH}"}


def locate(name: str) -> str | None:
    found = shutil.which(name, path=environment()["PATH"])
    return found and os.path.abspath(found)


def first_installed() -> str | None:
    return next(filter(None, map(locate, NAMES)), None)


def find_runtime(name: str | None) -> Runtime:
    """`name` is a program's name or path. None takes the first of NAMES that is installed."""
    path = locate(name) if name else first_installed()
    if path is None:
        if name is None:
            raise BackendError(f"The embedded backend needs runc, crun or runsc: {INSTALL}.")
        raise BackendError(
            f"The runtime {name!r} is not installed. Install it, give its path, or leave "
            f"`runtime` out to use the first of {', '.join(NAMES)}."
        )
    banner = _ask(path, "--version")
    found = re.match(rf"({'|'.join(NAMES)}) version (\S+)", banner)
    if not found:
        raise BackendError(
            f"{path} is not one of {', '.join(NAMES)}, which are the runtimes that the embedded "
            "backend drives. Name one of them, or use backend='docker'."
        )
    filters = bool(re.search(r"libseccomp|\+SECCOMP", banner))
    kernel = "\nSeccomp:" in Path("/proc/self/status").read_text(errors="replace")
    # Under gVisor a cell's system calls never reach the host's kernel.
    return Runtime(path, found[1], found[2], found[1] == "runsc" or (filters and kernel))


def _ask(path: str, question: str) -> str:
    try:
        return subprocess.run(
            [path, question],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment(),
            errors="replace",
            timeout=30,
            check=False,
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BackendError(f"The runtime {path} does not run: {error}. Reinstall it.") from error


def cause(output: str) -> str:
    """What matters of a runtime's words, on one line."""
    last = output.strip().rpartition("\n")[2]
    if logged := re.search(r'msg="(.*)"', last):
        last = logged[1].replace('\\"', '"')
    return " ".join(last.split())[-600:].rstrip(".")
