"""The scratch space in /tmp: the home folder there, and the results that are left in it."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable
from itertools import islice

from .workspace import walk

SCRATCH = "/tmp"
HOME = f"{SCRATCH}/home"
_MAX_FILES = 10_000  # whatever the workspace may hold
_IMAGE_HOME = os.path.expanduser("~")

# What libraries keep there for themselves: hidden files, their own folders, and tempfile's names.
_NO_RESULT = re.compile(
    r"(^|/)(\.|(joblib|pip|pymp|pytest|polars)[-_/]|tmp\w{8}$|Rtmp\w{6}/)|\.(lock|pid|tmp)$"
    r"|/(scikit_learn_data|seaborn-data|nltk_data|__pycache__)/"
)


def move_home() -> None:
    """Libraries make folders under ~, and the image's own home is read-only."""
    if not os.access(_IMAGE_HOME, os.W_OK):
        os.makedirs(HOME, exist_ok=True)
        os.environ["HOME"] = HOME


def link_image_home() -> None:
    """What an image or a mount has put in the image's home is still found under ~."""
    if _IMAGE_HOME != "/" and not os.access(_IMAGE_HOME, os.W_OK):
        with contextlib.suppress(OSError):  # the image has no home, or hides it from this user
            for name in os.listdir(_IMAGE_HOME):
                os.makedirs(HOME, exist_ok=True)
                os.symlink(f"{_IMAGE_HOME}/{name}", f"{HOME}/{name}")


class ScratchFiles:
    """Finds new files that look like results. A cell that leaves /tmp alone costs no scan."""

    def __init__(self, max_files: int, max_path: int) -> None:
        self._max_files = min(max_files, _MAX_FILES)
        self._max_path = max_path
        self._usage = (0, 0, 0)
        self._known: set[str] = set()

    def take(self, copied: Iterable[str]) -> list[str]:
        """The paths of those that have appeared since the last call, and were not `copied` out."""
        space = os.statvfs(SCRATCH)
        usage = (space.f_bfree, space.f_ffree, os.stat(SCRATCH).st_mtime_ns)
        if usage == self._usage:
            return []
        self._usage, before = usage, self._known
        self._known = {
            f"{SCRATCH}/{path}"
            for path, info in islice(walk(SCRATCH, self._max_path), self._max_files)
            if stat.S_ISREG(info.st_mode) and info.st_size and not _NO_RESULT.search(path)
        }
        names = set(map(os.path.basename, copied))
        return sorted(new for new in self._known - before if os.path.basename(new) not in names)
