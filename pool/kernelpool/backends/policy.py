"""What a Spec comes to on any engine that runs containers. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ..errors import BackendError
from ..spec import UID, Spec, Tmpfs
from .base import ImageChanged

WARMING_SHARES = 256
FULL_SHARES = 1024

# gVisor spends host threads of its own: about 60 when idle, and 10 for each process inside.
_GVISOR_THREADS_PER_PROCESS = 16


def refuse_without(missing: Iterable[str], spec: Spec, who: str, fixes: Mapping[str, str]) -> None:
    """Raise if a restriction is missing and not waived."""
    if restrictions := sorted(set(missing) - spec.waive):
        by_fix: dict[str, list[str]] = {}
        for restriction in restrictions:
            by_fix.setdefault(fixes[restriction], []).append(restriction)
        advice = "; ".join(f"for {', '.join(names)}, {fix}" for fix, names in by_fix.items())
        raise BackendError(
            f"{who} cannot apply these restrictions: {', '.join(restrictions)}. To fix it: "
            f"{advice}. Or accept the risk with waive={sorted({*restrictions, *spec.waive})}."
        )


def swap_fix(cgroup: str) -> str:
    """What to do where memory can be limited and swap cannot."""
    fix = "boot with swapaccount=1"
    if cgroup == "v2":
        # Docker looks for memory.swap.max in its own cgroup, and the root cgroup has none.
        fix = (
            "use a kernel with CONFIG_SWAP, boot without swapaccount=0, "
            "and run the engine outside the root cgroup"
        )
    return f"{fix} (waiving is harmless where there is no swap)"


def rlimits(spec: Spec, *, gvisor: bool) -> dict[str, int]:
    limits = {
        "nofile": spec.limits.open_files,
        # One byte fits no dump, and unlike 0 it also stops those that the host pipes to a program.
        "core": 1,
        # /dev/mqueue would be one more place to write.
        "msgqueue": 0,
    }
    if spec.volume:
        # No sparse file can claim more than the cap. A full tmpfs still gives ENOSPC.
        limits["fsize"] = max(spec.limits.workspace, *(2 * folder.size for folder in spec.tmpfs))
    if gvisor:
        # Only here: on a shared kernel, nproc would count all the sandboxes together.
        limits["nproc"] = spec.limits.pids
    return limits


def host_tasks(spec: Spec, *, gvisor: bool) -> int:
    """The limit for the pids cgroup."""
    return spec.limits.pids * (_GVISOR_THREADS_PER_PROCESS if gvisor else 1)


def memory_and_swap(spec: Spec, cgroup: str) -> int:
    """The limit on the two together that allows no swap."""
    # systemd is never told of a swap limit of 0, and lifts it at the next update or reload. It
    # keeps one of 1 byte, which the kernel rounds down.
    return spec.limits.memory + (cgroup == "v2")


def tmpfs_options(folder: Tmpfs, *, gvisor: bool) -> list[str]:
    options = ["rw", "exec" if folder.executable else "noexec", "nosuid", "nodev"]
    options += [f"size={folder.size}", f"uid={UID}", f"gid={UID}", "mode=755"]
    if not gvisor:  # its tmpfs has no such cap, so there only memory bounds the count
        options.append(f"nr_inodes={folder.inodes}")
    return options


def require_image(spec: Spec, image_id: str) -> None:
    if spec.image_id not in ("", image_id):
        raise ImageChanged("the image was made again")


def no_program(image: str, spec: Spec) -> BackendError:
    return BackendError(
        f"The image {image} has no `{spec.command[0]}` on its PATH. Use "
        "an image with Python 3.10+ and ipykernel, or leave `image` out."
    )


def image_on_its_way(image: str) -> BackendError:
    return BackendError(
        f"The image {image} was removed, and is being made again. Try again in a minute."
    )


#: In what runtimes say when they cannot apply the AppArmor profile, or find the program.
NO_PROFILE = r"(?i)apparmor|/attr/exec"
NO_PROGRAM = r"executable file.* not found|error finding executable|failed to load"
