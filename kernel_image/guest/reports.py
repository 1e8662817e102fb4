"""Tells each cell and command which files changed while it ran."""

from __future__ import annotations

import contextlib
import os
from itertools import islice

from .changes import Changes
from .scratch import ScratchFiles


class FileReports:
    """Nothing says who wrote a file, so those that run side by side all report it."""

    def __init__(self, root: str, max_files: int, changes: Changes, scratch: ScratchFiles) -> None:
        self._root, self._max_files = root, max_files
        self._changes, self._scratch = changes, scratch
        self._found: dict[object, dict[str, None]] = {}  # by others, for each that still runs

    def begin(self, who: object) -> None:
        self._found[who] = {}

    def end(self, who: object) -> tuple[list[tuple[str, int]], list[str]]:
        """The changed files in the workspace with their sizes, and the new ones in /tmp."""
        if (earlier := self._found.pop(who, None)) is None:
            return [], []
        changed = self._changes.take()
        for found in self._found.values():
            room = self._max_files - len(found)
            found.update((path, None) for path, _ in islice(changed, room))
        if earlier:
            sizes = dict(changed)
            for path in earlier.keys() - sizes.keys():
                with contextlib.suppress(OSError):  # it has been removed since
                    sizes[path] = os.lstat(f"{self._root}/{path}").st_size
            changed = sorted(sizes.items())[: self._max_files]
        return changed, self._scratch.take(copied=(path for path, _ in changed))
