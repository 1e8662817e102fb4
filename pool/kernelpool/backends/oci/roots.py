"""A folder as the root of sandboxes, which share it and never change it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

Mount = dict[str, Any]


def bind(source: str, target: str, access: str = "ro") -> Mount:
    # Not "rbind": mounts beneath the folder would come along writable.
    options = ["bind", access, "nosuid", "nodev", "rprivate"]
    return {"type": "bind", "source": source, "destination": target, "options": options}


@dataclass(frozen=True)
class Root:
    name: str
    path: Path
    environment: Mapping[str, str]
    id: str = ""  # of one that we built, and which therefore never changes

    def layout(self, targets: Iterable[str]) -> tuple[dict[str, Any], list[Mount], dict[str, str]]:
        """config.json's root, the mounts that come first, and the links that the shim makes.

        A runtime would make each missing mount point in the shared folder, for good. So if one is
        missing, the root is an empty folder of the shim's, with the image's parts mounted in it.
        """
        paths = {PurePosixPath(target) for target in targets}
        outermost = {path for path in paths if paths.isdisjoint(path.parents)}
        missing = [path for path in outermost if not self._outside(path).is_dir()]
        if not missing:
            return {"path": str(self.path), "readonly": True}, [], {}
        mounts, links = [], {}
        opened = {parent for path in missing for parent in path.parents}
        pending = [PurePosixPath("/")]
        while pending:
            folder = pending.pop()
            for entry in sorted(self._outside(folder).iterdir()):
                inside = folder / entry.name
                if inside in outermost:
                    continue
                if entry.is_symlink():
                    links[str(inside)] = os.readlink(entry)
                elif inside in opened and entry.is_dir():
                    pending.append(inside)
                else:
                    mounts.append(bind(str(entry), str(inside)))
        return {"path": "root", "readonly": True}, mounts, links

    def _outside(self, path: PurePosixPath) -> Path:
        return self.path / path.relative_to("/")
