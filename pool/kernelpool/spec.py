"""All the policy of a sandbox, in terms that belong to no engine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from .limits import MAX_FILES, MIB, Limits

UID = 10001
WORKSPACE = "/workspace"
WORKSPACE_ALIAS = "/mnt/data"  # as hosted interpreters have it; the default image links it
PACKAGES = "/packages"
# Under a tmpfs of the runtime's, so that no image needs a mount point for it.
SNAPSHOT = "/dev/kernelpool-snapshot"
LABEL = "kernelpool"

#: The restrictions that an engine may be unable to apply, by the names that `waive` takes.
WAIVABLE = frozenset(
    {"seccomp", "memory", "swap", "cpu", "processes"}
    | {"disk", "noexec", "network", "network-policy"}  # only a cluster lacks these
)


def shared_memory(limits: Limits) -> int:
    """The size of /dev/shm: a quarter of memory, less where the other folders have been raised."""
    spare = limits.memory * 5 // 8 - (0 if limits.disk else limits.workspace) - limits.tmp
    return max(min(spare, limits.memory // 4), min(limits.memory // 16, 64 * MIB))


@dataclass(frozen=True)
class Tmpfs:
    """A writable folder, owned by UID. Always mounted nosuid and nodev."""

    path: str
    size: int
    inodes: int
    executable: bool


@dataclass(frozen=True)
class VolumeMount:
    """Where a backend finds a workspace on disk. It is owned by UID."""

    kind: Literal["device", "folder", "container", "claim", "node"]
    source: str


@dataclass(frozen=True)
class Spec:
    command: tuple[str, ...]
    limits: Limits
    image: str | None = None  # None is the default image, built when it is missing
    image_id: str = ""  # if set, a start fails where the image is no longer this one
    runtime: str | None = None
    mounts: Mapping[str, str] = field(default_factory=dict)  # checked host folder -> path inside
    waive: frozenset[str] = frozenset()
    packages: bool = False  # whether cells can install any
    volume: VolumeMount | None = None  # with limits.disk, each start has one
    disk_folder: str | None = None
    disk_reserve: int = 0
    # Where in a cluster it runs.
    namespace: str | None = None
    node_selector: Mapping[str, str] = field(default_factory=dict)
    storage_class: str | None = None
    pull_secrets: tuple[str, ...] = ()

    @property
    def tmpfs(self) -> tuple[Tmpfs, ...]:
        # Inodes are charged to the memory limit but not to the size, so they need their own cap.
        inodes = MAX_FILES + 1
        workspace = Tmpfs(WORKSPACE, self.limits.workspace, inodes, executable=True)
        folders: tuple[Tmpfs, ...] = (
            *(() if self.volume else (workspace,)),
            Tmpfs("/tmp", self.limits.tmp, inodes, executable=False),
            Tmpfs("/dev/shm", shared_memory(self.limits), 1024, executable=False),
        )
        room = self.limits.memory * 7 // 8 - sum(folder.size for folder in folders)
        if any(f"{target}/".startswith(f"{WORKSPACE_ALIAS}/") for target in self.mounts.values()):
            # It hides the image's link, through which the mount would land on the workspace.
            folders += (Tmpfs("/mnt", MIB, 1024, executable=False),)
        if not self.packages:
            return folders
        size = max(min(self.limits.memory // 4, room), MIB)
        return (*folders, Tmpfs(PACKAGES, size, 3 * inodes, executable=True))
