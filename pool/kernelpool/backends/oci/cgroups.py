"""Where this user may make cgroups, and which limits they can hold."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..policy import swap_fix
from .runtime import environment
from .state import PREFIX

ROOT = Path("/sys/fs/cgroup")
# Under one parent, sandboxes compete for CPU time with each other, and as one with all else.
_PARENT = "/kernelpool"

# For each restriction: the controller, and the file that holds the limit.
_FILES = {
    "v1": {
        "memory": ("memory", "memory.limit_in_bytes"),
        "swap": ("memory", "memory.memsw.limit_in_bytes"),
        "cpu": ("cpu", "cpu.cfs_quota_us"),
        "processes": ("pids", "pids.max"),
    },
    "v2": {
        "memory": ("memory", "memory.max"),
        "swap": ("memory", "memory.swap.max"),
        "cpu": ("cpu", "cpu.max"),
        "processes": ("pids", "pids.max"),
    },
}
RESTRICTIONS = frozenset(_FILES["v2"])

_DELEGATE = (
    "delegate the controllers to your user (sudo systemctl edit user@.service, add "
    "'Delegate=cpu memory pids' under [Service], and log in again)"
)
_NO_SESSION = (
    "run as root, or in a systemd user session (install dbus-user-session, and log in or run "
    "sudo loginctl enable-linger $USER)"
)
_MAKE_ROOM = (
    f"move this container's processes out of its top cgroup (mkdir -p {ROOT}/init && "
    f"xargs -rn1 <{ROOT}/cgroup.procs >{ROOT}/init/cgroup.procs)"
)


@dataclass(frozen=True)
class Cgroups:
    version: str = "none"  # or "v1", "v2"
    parent: str = ""  # of the sandboxes' cgroups, below the root
    systemd: bool = False  # it makes them, and must be asked to
    lacks: Mapping[str, str] = field(default_factory=dict)  # restriction -> the fix
    hierarchies: tuple[str, ...] = ()  # where v1 has them mounted

    def setting(self, name: str) -> str | None:
        """config.json's cgroupsPath."""
        if self.systemd:
            return f"{os.path.basename(self.parent)}:{PREFIX[:-1]}:{name.removeprefix(PREFIX)}"
        return None if self.version == "none" else f"{self.parent}/{name}"

    def folders(self, name: str) -> list[str]:
        """Every cgroup that a runtime may make for a sandbox."""
        if self.version == "v1":
            return [f"{each}{self.parent}/{name}" for each in self.hierarchies]
        return [] if self.version == "none" else [str(self._folder(name, ""))]

    def own_parents(self) -> list[str]:
        """The cgroups that exist only to hold sandboxes. The last shim removes them."""
        return [os.path.dirname(each) for each in self.folders("x") if self.parent == _PARENT]

    def oom_file(self, name: str) -> str | None:
        file = "memory.events" if self.version == "v2" else "memory.oom_control"
        return None if self.version == "none" else str(self._folder(name, "memory") / file)

    def not_applied(self, name: str, resources: Mapping[str, Any]) -> set[str]:
        """The limits that were asked for and are not there. Runtimes drop some without a word."""
        memory = resources.get("memory", {})
        asked = {
            "memory": memory.get("limit"),
            # v1 counts memory and swap together.
            "swap": memory.get("swap") and (memory["swap"] if self.version == "v1" else 1),
            "cpu": resources.get("cpu", {}).get("quota"),
            "processes": resources.get("pids", {}).get("limit"),
        }
        missing = {kind for kind, most in asked.items() if most}
        for kind in tuple(missing):
            controller, file = _FILES[self.version][kind]
            slack = 1000 if kind == "cpu" else 0  # systemd rounds up to a hundredth of a CPU
            with suppress(OSError, ValueError):
                found = int((self._folder(name, controller) / file).read_text().split()[0])
                if 0 <= found <= asked[kind] + slack:
                    missing.remove(kind)
        return missing

    def _folder(self, name: str, controller: str) -> Path:
        top = ROOT / controller if self.version == "v1" else ROOT
        return top / self.parent.lstrip("/") / (f"{name}.scope" if self.systemd else name)


def find_cgroups() -> Cgroups:
    root = os.geteuid() == 0
    if not (ROOT / "cgroup.controllers").exists():
        return _v1() if root else _none("run as root, or boot with cgroup v2")
    systemd = os.path.isdir("/run/systemd/system")
    if root:
        if not os.access(ROOT, os.W_OK):
            return _none("mount /sys/fs/cgroup writable (in a container, make it privileged)")
        if not systemd and _has_processes(ROOT):
            return _none(_MAKE_ROOM)
        # Where systemd runs, it switches controllers on and off in all that it has not handed over.
        parent = "/system.slice" if systemd else _PARENT
        return _v2(ROOT, parent, systemd, "enable the controller in the kernel or the outer cgroup")
    uid, env = os.geteuid(), environment()
    manager = f"/user.slice/user-{uid}.slice/user@{uid}.service"
    bus = "DBUS_SESSION_BUS_ADDRESS" in env or os.path.exists(f"{env.get('XDG_RUNTIME_DIR')}/bus")
    if systemd and bus and (ROOT / manager[1:]).is_dir():
        return _v2(ROOT / manager[1:], f"{manager}/user.slice", True, _DELEGATE)
    # A service with Delegate= and DelegateSubgroup=, or a cgroup that was handed over with chown.
    parent = os.path.dirname(_own())
    if os.access(ROOT / parent.lstrip("/") / "cgroup.procs", os.W_OK):
        fix = "delegate the controller too (Delegate=cpu memory pids)"
        return _v2(ROOT / parent.lstrip("/"), parent.rstrip("/"), False, fix)
    return _none(_NO_SESSION)


def _has_processes(top: Path) -> bool:
    """A container's top cgroup, unlike a machine's, hands no memory on while it holds a process."""
    return (top / "cgroup.type").exists() and bool((top / "cgroup.procs").read_bytes())


def _own() -> str:
    return Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()


def _none(fix: str) -> Cgroups:
    return Cgroups(lacks=dict.fromkeys(RESTRICTIONS, fix))


def _v1() -> Cgroups:
    lacks = {}
    for kind, (controller, file) in _FILES["v1"].items():
        if not os.access(ROOT / controller / "cgroup.procs", os.W_OK):
            lacks[kind] = "mount its cgroup, writable (in a container, make it privileged)"
        elif kind == "swap" and not (ROOT / controller / file).exists():
            lacks[kind] = swap_fix("v1")
        elif kind == "cpu" and not (ROOT / controller / file).exists():
            lacks[kind] = "use a kernel that was built with CONFIG_CFS_BANDWIDTH"
    mounted = (file.parent for file in ROOT.glob("*/cgroup.procs"))
    hierarchies = tuple(str(each) for each in mounted if not each.is_symlink())
    version = "none" if set(lacks) == RESTRICTIONS else "v1"
    return Cgroups(version, _PARENT, lacks=lacks, hierarchies=hierarchies)


def _v2(granted: Path, parent: str, systemd: bool, fix: str) -> Cgroups:
    controllers = (granted / "cgroup.controllers").read_text().split()
    lacks = {kind: fix for kind, (needs, _) in _FILES["v2"].items() if needs not in controllers}
    # The root cgroup has neither file.
    for limit in (*granted.glob("memory.max"), *granted.glob("*/memory.max"))[:1]:
        if not limit.with_name("memory.swap.max").exists():
            lacks["swap"] = swap_fix("v2")
    return Cgroups("v2", parent, systemd, lacks)
