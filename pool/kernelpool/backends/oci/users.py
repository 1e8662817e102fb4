"""The user namespace that a sandbox needs when its owner is not root."""

from __future__ import annotations

import os
import pwd
from contextlib import suppress
from pathlib import Path

from ...errors import BackendError
from ...spec import UID
from .runtime import Runtime, locate

ETC = Path("/etc")

Mappings = dict[str, list[dict[str, int]]]


def id_mappings(runtime: Runtime) -> Mappings:
    """Keys of config.json's "linux"; none for root.

    The owner is the sandbox's root, as whom nothing runs. Cells get one of its subordinate ids, so
    they have none of its rights on the host.
    """
    if runtime.gvisor and os.geteuid():
        raise BackendError(
            "The embedded backend can use gVisor only as root. Run as root, or install runc and "
            "leave `runtime` out."
        )
    return subordinate_mappings()


def subordinate_mappings() -> Mappings:
    if (uid := os.geteuid()) == 0:
        return {}
    if not (locate("newuidmap") and locate("newgidmap")):
        raise BackendError(
            "Without root, the embedded backend needs newuidmap and newgidmap: "
            "sudo apt install uidmap, or sudo dnf install shadow-utils."
        )
    return {
        f"{kind}Mappings": [
            {"containerID": 0, "hostID": own, "size": 1},
            {"containerID": UID, "hostID": _subordinate(ETC / f"sub{kind}", uid), "size": 1},
        ]
        for kind, own in (("uid", uid), ("gid", os.getegid()))
    }


def _subordinate(file: Path, uid: int) -> int:
    names = [str(uid)]
    with suppress(KeyError):
        names.append(pwd.getpwuid(uid).pw_name)
    with suppress(OSError):
        for line in file.read_text(errors="replace").splitlines():
            with suppress(ValueError):
                name, first, count = line.split(":")
                if name in names and int(count) > 0:
                    # The one that rootless Docker and Podman would give to the same uid.
                    return int(first) + min(UID, int(count)) - 1
    raise BackendError(
        f"Without root, the embedded backend needs subordinate ids, and {file} has none for "
        f"{names[-1]}. Add a free range: sudo usermod --add-subuids 200000-265535 "
        f"--add-subgids 200000-265535 {names[-1]}"
    )
