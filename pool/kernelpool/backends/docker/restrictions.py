"""A Spec in Docker's terms, and the error for a missing restriction. No I/O."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...spec import LABEL, UID, WORKSPACE, Spec, VolumeMount
from .. import policy
from ..profiles import APPARMOR_NAME, seccomp_profile
from ..volumes.loop import MOUNT_OPTIONS
from .host import Host
from .images import PinnedImage

_FIXES = {
    "seccomp": "use an engine and a kernel that were built with seccomp",
    "memory": "enable the memory cgroup (a rootless engine needs cgroup v2 and delegation)",
    "cpu": "enable the cpu cgroup (for a rootless engine, delegate it to your user)",
    "processes": "enable the pids cgroup (a rootless engine needs cgroup v2 and delegation)",
}

# What the daemon says when it drops a setting. The first match counts: "swap" also says "memory".
_WARNINGS = (
    ("swap limit", "swap"),
    ("memory limit", "memory"),
    ("pids limit", "processes"),
    ("cfs", "cpu"),
    ("seccomp", "seccomp"),
)


def require(missing: Iterable[str], spec: Spec, host: Host) -> None:
    """Raise if a restriction is missing and not waived."""
    swap = _FIXES["memory"] if "memory" in host.lacks else policy.swap_fix(host.cgroup)
    policy.refuse_without(missing, spec, "This engine", _FIXES | {"swap": swap})


def lacking(host: Host) -> frozenset[str]:
    # Under gVisor a cell's system calls never reach the host's kernel, which is seccomp's equal.
    return host.lacks - {"seccomp"} if host.gvisor else host.lacks


def dropped_restrictions(warnings: Iterable[str]) -> set[str]:
    """The restrictions that the daemon's warnings on `create` say it has left out."""
    found = (
        next((restriction for words, restriction in _WARNINGS if words in warning.lower()), None)
        for warning in warnings
    )
    return {restriction for restriction in found if restriction}


def container_config(
    spec: Spec, host: Host, image: PinnedImage, owner: str, *, apparmor: bool
) -> dict[str, Any]:
    """The body of a `create` request."""
    security = ["no-new-privileges"]
    if "seccomp" not in host.lacks:
        security.append(f"seccomp={seccomp_profile()}")
    if apparmor:
        security.append(f"apparmor={APPARMOR_NAME}")
    mounts = [_bind(source, target) for source, target in spec.mounts.items()]
    if (volume := spec.volume) and volume.kind == "device":
        mounts.append(_on_device(volume))
    return {
        "Image": image.id,
        # With an entrypoint given, the daemon leaves the image's own command out too.
        "Entrypoint": list(spec.command),
        "User": f"{UID}:{UID}",
        "WorkingDir": WORKSPACE,
        "Labels": {LABEL: owner},
        "Healthcheck": {"Test": ["NONE"]},
        "StopSignal": "SIGKILL",
        "AttachStdin": True,
        "AttachStdout": True,
        "AttachStderr": True,
        "OpenStdin": True,
        # With AutoRemove: when the owner dies, input ends, the sandbox exits and is removed.
        "StdinOnce": True,
        "Tty": False,
        # Skips the daemon's network set-up, which is slow even for the network "none".
        "NetworkDisabled": True,
        "HostConfig": {
            "AutoRemove": True,
            "Runtime": host.runtime,
            "Init": False,
            "LogConfig": {"Type": "none"},
            "NetworkMode": "none",
            "IpcMode": "private",
            "CgroupnsMode": "private",
            "CapDrop": ["ALL"],
            "SecurityOpt": security,
            "ReadonlyRootfs": True,
            "Tmpfs": _tmpfs(spec, host, image),
            "Mounts": mounts,
            "VolumesFrom": [volume.source] if volume and volume.kind == "container" else [],
            **_resources(spec, host),
        },
    }


def for_watcher(config: dict[str, Any]) -> None:
    """Change a sandbox's config into that of the container which holds and watches a volume."""
    # It runs no user's code, and has to give the volume to UID and to look into all its folders.
    config["User"] = "0:0"
    config["WorkingDir"] = "/"
    settings = config["HostConfig"]
    settings["CapAdd"] = ["CHOWN", "DAC_OVERRIDE"]
    del settings["Tmpfs"][WORKSPACE]
    volume = {"Type": "volume", "Target": WORKSPACE, "VolumeOptions": {"NoCopy": True}}
    settings["Mounts"] = [volume]


def _resources(spec: Spec, host: Host) -> dict[str, Any]:
    limits = spec.limits
    ulimits = policy.rlimits(spec, gvisor=host.gvisor)
    resources: dict[str, Any] = {
        "Memory": limits.memory,
        "MemorySwap": policy.memory_and_swap(spec, host.cgroup),
        "PidsLimit": policy.host_tasks(spec, gvisor=host.gvisor),
    }
    # Not under gVisor, most of whose releases could not raise the share afterwards.
    if host.cpu_shares and not host.gvisor:
        resources["CpuShares"] = policy.WARMING_SHARES
    # The daemon drops the other limits with a warning where it lacks them, but fails on this one.
    if "cpu" not in host.lacks:
        resources["NanoCpus"] = round(min(limits.cpus, host.cpus) * 1e9)
    resources["Ulimits"] = [{"Name": name, "Soft": n, "Hard": n} for name, n in ulimits.items()]
    return resources


def _tmpfs(spec: Spec, host: Host, image: PinnedImage) -> dict[str, str]:
    # Each VOLUME of an image would be a writable folder on the host's disk, with no cap.
    masked = image.volumes - {WORKSPACE, *spec.mounts.values()}
    masks = dict.fromkeys(sorted(masked), "ro,noexec,nosuid,nodev,size=4096")
    return masks | {
        folder.path: ",".join(policy.tmpfs_options(folder, gvisor=host.gvisor))
        for folder in spec.tmpfs
    }


def _on_device(volume: VolumeMount) -> dict[str, Any]:
    """It has no name, so the daemon unmounts and forgets it with the container."""
    options = {"type": "ext4", "device": volume.source, "o": f"nosuid,nodev,{MOUNT_OPTIONS}"}
    driver = {"Name": "local", "Options": options}
    return {
        "Type": "volume",
        "Target": WORKSPACE,
        "VolumeOptions": {"NoCopy": True, "DriverConfig": driver},
    }


def _bind(source: str, target: str) -> dict[str, Any]:
    return {
        "Type": "bind",
        "Source": source,
        "Target": target,
        "ReadOnly": True,
        # Mounts beneath the folder would come along writable.
        "BindOptions": {"NonRecursive": True},
    }
