"""What this machine and this user can give a sandbox."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .cgroups import Cgroups, find_cgroups
from .runtime import Runtime, find_runtime
from .users import Mappings, id_mappings


@dataclass(frozen=True)
class Host:
    runtime: Runtime
    cgroups: Cgroups
    id_mappings: Mappings
    apparmor: bool
    memory: int
    cpus: int

    @classmethod
    def detect(cls, runtime_name: str | None) -> Host:
        """Blocks while it asks the runtime for its version."""
        runtime = find_runtime(runtime_name)
        apparmor = False
        with suppress(OSError):
            apparmor = Path("/sys/module/apparmor/parameters/enabled").read_bytes()[:1] == b"Y"
        return cls(
            runtime=runtime,
            cgroups=find_cgroups(),
            id_mappings=id_mappings(runtime),
            apparmor=apparmor and not runtime.gvisor,
            memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
            cpus=len(os.sched_getaffinity(0)),
        )

    @property
    def lacks(self) -> dict[str, str]:
        """The restrictions that cannot be applied, each with its fix."""
        seccomp = {"seccomp": "use a runtime and a kernel that were built with seccomp"}
        return {**self.cgroups.lacks, **({} if self.runtime.seccomp else seccomp)}

    def fix(self, cause: str) -> str:
        """For a runtime's failure to make a container."""
        if self.runtime.kind == "crun" and "hybrid" in cause:
            return "Install runc, which works with this host's cgroups."
        if "keyring" in cause and "quota exceeded" in cause.lower():
            return (
                "Each sandbox takes one of your kernel keys, of which a user has 200: "
                "sudo sysctl kernel.keys.maxkeys=20000 kernel.keys.maxbytes=2000000."
            )
        if "not permitted" in cause.lower() or "permission denied" in cause.lower():
            if self.id_mappings:
                return (
                    "Check that you may make user namespaces (`unshare -r true`), and that the "
                    "image's folder is not mounted noexec."
                )
            return "Root needs its capabilities here; a container must be privileged."
        return f"Check the pool's settings, and that `{self.runtime.kind} run` works here."
