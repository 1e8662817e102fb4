"""What a daemon can do, read from `docker info`. No I/O."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ... import platforms
from ...errors import BackendError


@dataclass(frozen=True)
class Host:
    version: str
    memory: int
    cpus: int
    cgroup: str
    user_namespace: str
    runtime: str
    gvisor: bool
    apparmor: bool
    cpu_shares: bool
    lacks: frozenset[str]  # restrictions, by the names that `waive` takes
    platform: str
    system: str  # for people: "Docker Desktop"
    storage: str
    selinux: bool
    podman: bool = False
    machine: tuple[str, str] = ("", "")  # its name, and its kernel's release

    @classmethod
    def from_info(cls, info: Mapping[str, Any], runtime: str | None) -> Host:
        if info.get("OSType") != "linux":
            raise BackendError("Docker is not set to run Linux containers. Switch it to them.")
        runtimes = info.get("Runtimes") or {}
        runtime = runtime or str(info.get("DefaultRuntime") or "runc")
        # Docker 23 and later also take the full name of a containerd shim, without listing it.
        if runtime not in runtimes and not runtime.startswith("io.containerd."):
            fix = "Install gVisor, run `sudo runsc install`" if runtime == "runsc" else "Add it"
            raise BackendError(
                f"Docker has no runtime {runtime!r}; it has {', '.join(sorted(runtimes))}. "
                f"{fix} and restart Docker, or leave `runtime` out."
            )
        entry = runtimes.get(runtime) or {}
        program = entry.get("path") or entry.get("runtimeType") or runtime
        gvisor = "runsc" in posixpath.basename(program)
        # Each reads like "name=seccomp,profile=default".
        security = {
            option.partition(",")[0].removeprefix("name=")
            for option in info.get("SecurityOptions") or ()
        }
        # Rootless Docker on cgroup v1 takes every limit, and applies none.
        cgroups = info.get("CgroupDriver") != "none"
        applies = {
            "seccomp": "seccomp" in security,
            "memory": cgroups and info.get("MemoryLimit"),
            "swap": cgroups and info.get("SwapLimit"),
            "cpu": cgroups and info.get("CpuCfsQuota") and info.get("CpuCfsPeriod"),
            "processes": cgroups and info.get("PidsLimit"),
        }
        remapped = "userns-remap" if "userns" in security else "none"
        containerd = "io.containerd.snapshotter" in str(info.get("DriverStatus"))
        return cls(
            version=str(info.get("ServerVersion", "")),
            memory=int(info["MemTotal"]),
            cpus=int(info["NCPU"]),
            cgroup=f"v{info.get('CgroupVersion') or 1}" if cgroups else "none",
            user_namespace="rootless" if "rootless" in security else remapped,
            runtime=runtime,
            gvisor=gvisor,
            apparmor="apparmor" in security and not gvisor,
            cpu_shares=bool(cgroups and info.get("CPUShares")),
            lacks=frozenset(restriction for restriction, applied in applies.items() if not applied),
            platform=platforms.of_machine(str(info.get("Architecture"))),
            system=str(info.get("OperatingSystem")),
            storage=str(info.get("Driver")) + " (containerd)" * containerd,
            selinux="selinux" in security,
            machine=(str(info.get("Name")), str(info.get("KernelVersion"))),
        )
