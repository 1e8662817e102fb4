"""What a shim is asked to make: a Spec as an OCI runtime's config.json."""

from __future__ import annotations

import json
import os
import resource
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...spec import LABEL, UID, WORKSPACE, Spec
from .. import policy
from ..profiles import APPARMOR_NAME, seccomp_profile
from ..volumes.loop import MOUNT_OPTIONS
from . import state
from .host import Host
from .roots import Root, bind

_PERIOD = 100_000

# What Docker hides and freezes too: the host kernel's own state.
_MASKED = (
    *("/proc/acpi", "/proc/asound", "/proc/interrupts", "/proc/kcore", "/proc/keys"),
    *("/proc/latency_stats", "/proc/sched_debug", "/proc/scsi", "/proc/timer_list"),
    *("/proc/timer_stats", "/sys/devices/virtual/powercap", "/sys/firmware"),
)
_READ_ONLY = ("/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger")
_CAPABILITY_SETS = ("bounding", "effective", "permitted", "inheritable", "ambient")

Plan = dict[str, Any]


def for_sandbox(name: str, spec: Spec, host: Host, root: Root, *, apparmor: bool) -> Plan:
    """Blocks while it reads the root's folders."""
    gvisor = host.runtime.gvisor
    plan = _plan(name, host, root, spec.command, UID, capabilities=[])
    config = plan["config"]
    if volume := spec.volume:
        source = volume.source
        if volume.kind == "device":
            plan["device"], source = [source, MOUNT_OPTIONS], f"{plan['folder']}/workspace"
        config["mounts"].append(bind(source, WORKSPACE, "rw"))
    config["mounts"] += [
        *(
            _mount("tmpfs", folder.path, *policy.tmpfs_options(folder, gvisor=gvisor))
            for folder in spec.tmpfs
        ),
        *(bind(source, target) for source, target in spec.mounts.items()),
    ]
    config["root"], borrowed, plan["links"] = root.layout(
        [mount["destination"] for mount in config["mounts"]]
    )
    config["mounts"][:0] = borrowed
    # Newer gVisor cannot remount a root that is noexec, as the shim's folder in /run often is.
    plan["exec_root"] = gvisor and bool(borrowed)
    config["linux"]["resources"] |= _resources(spec, host)
    rlimits = policy.rlimits(spec, gvisor=gvisor)
    if resource.getrlimit(resource.RLIMIT_CORE)[1] == 0:
        rlimits["core"] = 0  # it cannot be raised
    config["process"] |= {
        "cwd": WORKSPACE,
        "rlimits": [
            {"type": f"RLIMIT_{name.upper()}", "soft": most, "hard": most}
            for name, most in rlimits.items()
        ],
    }
    if apparmor:
        config["process"]["apparmorProfile"] = APPARMOR_NAME
    return plan


def for_build(host: Host, root: Root, command: Sequence[str]) -> Plan:
    """The recipe's one step: as root and with no limits, but within the other restrictions."""
    capabilities = ["CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER"]
    plan = _plan(state.new_name(), host, root, command, 0, capabilities)
    plan["runtime"] = host.runtime.command(systemd=host.cgroups.systemd, writable_root=True)
    plan["config"]["root"] = {"path": str(root.path)}
    plan["config"]["mounts"].append(_mount("tmpfs", "/dev/shm", "nosuid", "nodev", "mode=1777"))
    return plan


def _plan(
    name: str, host: Host, root: Root, command: Sequence[str], uid: int, capabilities: list[str]
) -> Plan:
    cgroups = host.cgroups
    namespaces = ["pid", "network", "ipc", "uts", "mount"]
    namespaces += ["cgroup"] * os.path.exists("/proc/self/ns/cgroup")
    namespaces += ["user"] * bool(host.id_mappings)
    linux: dict[str, Any] = {
        "namespaces": [{"type": kind} for kind in namespaces],
        **host.id_mappings,
        "resources": {},
        "maskedPaths": _MASKED,
        "readonlyPaths": _READ_ONLY,
    }
    if path := cgroups.setting(name):
        linux["cgroupsPath"] = path
    if not host.id_mappings:  # a user namespace can make no device anyway
        linux["resources"]["devices"] = [{"allow": False, "access": "rwm"}]
    if not host.runtime.gvisor:
        # The supervisor answers for the name localhost, on port 53.
        linux["sysctl"] = {"net.ipv4.ip_unprivileged_port_start": "0"}
        if host.runtime.seccomp:
            linux["seccomp"] = json.loads(seccomp_profile())
    sealed = ("nosuid", "noexec", "nodev")
    config = {
        "ociVersion": "1.0.2",
        "hostname": name.removeprefix(state.PREFIX)[:12],
        "annotations": {LABEL: str(os.getpid())},
        "process": {
            "args": list(command),
            "env": [f"{key}={value}" for key, value in root.environment.items()],
            "cwd": "/",
            "user": {"uid": uid, "gid": uid},
            "capabilities": dict.fromkeys(_CAPABILITY_SETS, ())
            | dict.fromkeys(_CAPABILITY_SETS[:3], capabilities),
            "noNewPrivileges": True,
        },
        "mounts": [
            _mount("proc", "/proc", *sealed),
            _mount("tmpfs", "/dev", "nosuid", "noexec", "mode=755", "size=64k"),
            _mount("devpts", "/dev/pts", "nosuid", "noexec", "newinstance", "ptmxmode=0666"),
            _mount("sysfs", "/sys", *sealed, "ro"),
            # The supervisor reads there why a kernel died.
            *[_mount("cgroup", "/sys/fs/cgroup", *sealed, "ro")] * (cgroups.version != "none"),
        ],
        "linux": linux,
    }
    folder, runc = str(Path(state.folder(), name)), host.runtime.kind == "runc"
    return {
        "name": name,
        "folder": folder,
        "runtime": host.runtime.command(systemd=cgroups.systemd),
        "cgroups": cgroups.folders(name),
        "parent_cgroups": cgroups.own_parents(),
        "oom_file": cgroups.oom_file(name),
        "start_fifo": f"{folder}/state/{name}/exec.fifo" if runc else None,
        # Otherwise `delete` only removes the cgroups and the state, as the shim does anyway.
        "needs_delete": not runc or cgroups.systemd or cgroups.version == "none",
        "links": {},
        "config": config,
    }


def _resources(spec: Spec, host: Host) -> dict[str, Any]:
    lacks, gvisor = host.lacks, host.runtime.gvisor
    resources: dict[str, Any] = {}
    if "memory" not in lacks:
        resources["memory"] = {"limit": spec.limits.memory}
        if "swap" not in lacks:
            resources["memory"]["swap"] = policy.memory_and_swap(spec, host.cgroups.version)
    if "processes" not in lacks:
        resources["pids"] = {"limit": policy.host_tasks(spec, gvisor=gvisor)}
    if "cpu" not in lacks:
        quota = round(min(spec.limits.cpus, host.cpus) * _PERIOD)
        resources["cpu"] = {"quota": quota, "period": _PERIOD}
        if not gvisor:  # most of its releases could not raise the share afterwards
            resources["cpu"]["shares"] = policy.WARMING_SHARES
    return resources


def _mount(kind: str, destination: str, *options: str) -> dict[str, Any]:
    return {"type": kind, "source": kind, "destination": destination, "options": options}
