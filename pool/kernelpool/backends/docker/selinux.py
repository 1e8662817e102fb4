"""Under SELinux a container reads only the host's files whose label lets it."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ...spec import SNAPSHOT
from ...tasks import log

_ENFORCE = Path("/sys/fs/selinux/enforce")
_ATTRIBUTE = "security.selinux"
_SHARED = b"system_u:object_r:container_file_t:s0\0"  # what an engine's `:z` sets
_READABLE = {"container_file_t", "container_ro_file_t", "usr_t"}


def warn_of_unreadable(mounts: Mapping[str, str]) -> None:
    """A user's folder is never relabelled: other confined programs could lose their access.

    Only a warning, as the host's policy may allow more than the usual one.
    """
    for folder in mounts:
        if (kind := _enforced_type(folder)) and kind not in _READABLE:
            log.warning(
                "SELinux may keep cells from reading %s, which is labelled %s. "
                "Fix it with: chcon -R -t container_ro_file_t %s",
                *(folder, kind, shlex.quote(folder)),
            )


def label_snapshot(mounts: Mapping[str, str]) -> None:
    """That file is ours. If this fails its self-test does, and the pool goes without one."""
    for file, target in mounts.items():
        if sys.platform == "linux" and target == SNAPSHOT:
            with suppress(OSError):
                os.setxattr(file, _ATTRIBUTE, _SHARED)


def _enforced_type(path: str) -> str | None:
    with suppress(OSError, IndexError):
        if sys.platform == "linux" and _ENFORCE.read_bytes() == b"1":
            return os.fsdecode(os.getxattr(path, _ATTRIBUTE)).split(":")[2]
    return None
