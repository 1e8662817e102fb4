"""Which files in the workspace a cell created or changed, and which the host's copy lacks."""

from __future__ import annotations

import contextlib
import math
import os
import stat
import time
from collections.abc import Collection

from . import frames, spill
from .index import Index, content_of
from .workspace import PAGE_BYTES, PAGE_ROWS, Answer, Rows, unlock_folder

_DYING_SECONDS = 0.7
_MAX_REPORT_BYTES = 12 * 2**20  # so that it fits in a frame


class Changes:
    """What the workspace holds as this is made is no change."""

    def __init__(
        self, root: str, max_files: int, max_path: int, mounts: Collection[str] = ()
    ) -> None:
        self._root = root
        self._max_files = max_files
        self._max_path = max_path
        self._by_cells: dict[str, int] = {}
        self._by_host: dict[str, int] = {}
        self._mark = 0  # the host's name for the moment since which `_journal` is complete
        self._journal: set[str] = set()
        self._deadline = math.inf
        self._index = Index(root, max_files, max_path, mounts, self._on_change)
        self._index.refresh()

    def _on_change(self, path: str, info: os.stat_result | None, is_new: bool) -> None:
        if self._mark:
            self._journal.add(path)
            if len(self._journal) > PAGE_ROWS:
                self._mark, self._journal = 0, set()
        if not info or not stat.S_ISREG(info.st_mode):
            self._by_cells.pop(path, None)
        elif is_new and self._by_host.get(path) != content_of(info):
            self._by_cells[path] = info.st_size

    def _refresh(self, seconds: float = math.inf) -> None:
        unlock_folder(self._root)
        self._index.refresh(seconds)
        self._by_host = {}
        spill.keep_folder()

    def take(self) -> list[tuple[str, int]]:
        """The path and size of each file that is new or different since the last call."""
        with contextlib.suppress(TimeoutError):
            self._refresh(max(self._deadline - time.monotonic(), 0))
        changed, self._by_cells = self._by_cells, {}
        rows = sorted(c for c in changed.items() if len(os.fsencode(c[0])) <= self._max_path)
        while len(rows) > 100 and len(frames.dump(rows)) > _MAX_REPORT_BYTES:
            del rows[len(rows) * 3 // 4 :]
        return rows

    def hurry(self) -> None:
        """The host waits only a moment for a dying sandbox, so `take` cuts a long scan short."""
        self._deadline = time.monotonic() + _DYING_SECONDS

    def forget(self, path: str) -> None:
        """The host wrote this file, so it is no cell's doing."""
        self._by_cells.pop(path, None)
        with contextlib.suppress(OSError):  # a running cell may have removed it already
            self._by_host[path] = content_of(os.stat(f"{self._root}/{path}"))
        if len(self._by_host) > self._max_files:
            self._refresh()

    def since(self, body: bytes, since: int, mark: int) -> Answer:
        """Rows as of a listing, with mode 0 for what is gone: all that has changed `since` an
        earlier call's `mark`, and the paths in the body. Or else the host must list everything."""
        self._refresh()
        rows = Rows(self._root)
        paths = self._journal.union(frames.load(body)["paths"], rows.mapped)
        is_known = 0 < since == self._mark and self._index.has_events and not self._index.is_full
        self._mark, self._journal = mark, set()
        sizes = [len(os.fsencode(path)) for path in paths]
        is_small = len(sizes) <= PAGE_ROWS and sum(sizes) <= PAGE_BYTES
        if not (is_known and is_small and max(sizes, default=0) <= self._max_path):
            return {}, b""
        found = [rows.of(path, self._index.stat(path)) for path in sorted(paths)]
        return {"known": 1}, frames.dump({"rows": found})
