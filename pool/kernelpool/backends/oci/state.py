"""The folder in which each shim has one of its own, for as long as its sandbox lives."""

from __future__ import annotations

import fcntl
import json
import os
import secrets
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ...errors import BackendError
from .shim import PLAN

PREFIX = "kernelpool-"

# A shim makes its folder, and locks it with its next system call.
GRACE_SECONDS = 60


def folder() -> Path:
    """This user's own. Whoever could write there could choose what a sweep runs."""
    uid = os.geteuid()
    parents = ["/run"] if uid == 0 else [os.environ.get("XDG_RUNTIME_DIR"), f"/run/user/{uid}"]
    usable = (Path(each, "kernelpool") for each in parents if each and os.access(each, os.W_OK))
    path = next(usable, None) or Path(tempfile.gettempdir(), f"kernelpool-{uid}")
    try:
        path.mkdir(0o700, exist_ok=True)
        status = path.lstat()
    except OSError as error:
        raise BackendError(
            f"Cannot keep the sandboxes' state in {path}: {error.strerror}. "
            "Make room there, or set XDG_RUNTIME_DIR to a folder of your own."
        ) from error
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != uid or status.st_mode & 0o022:
        raise BackendError(
            f"{path} is for the sandboxes' state, but it is not a folder that only you can change. "
            "Remove it, or set XDG_RUNTIME_DIR to a folder of your own."
        )
    return path.absolute()


def new_name() -> str:
    return PREFIX + secrets.token_hex(8)


@contextmanager
def locked(path: str) -> Iterator[int]:
    """Hold a folder's lock. Raises OSError if another process has it."""
    lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield lock
    finally:
        os.close(lock)


@contextmanager
def abandoned(path: str) -> Iterator[dict[str, Any] | None]:
    """The plan in a shim's folder, under the folder's lock; or None while the shim lives."""
    plan = None
    with ExitStack() as stack:
        with suppress(OSError):
            lock = stack.enter_context(locked(path))
            try:
                plan = json.loads(Path(path, PLAN).read_bytes())
            except (FileNotFoundError, ValueError):
                # It never got as far as to run the runtime, so there is only the folder.
                if time.time() - os.fstat(lock).st_mtime >= GRACE_SECONDS:
                    name = os.path.basename(path)
                    plan = {"name": name, "folder": path, "runtime": [os.devnull], "cgroups": []}
        yield plan


def is_running(plan: Mapping[str, Any]) -> bool:
    """Whether a sandbox with no shim has been started and still runs, as for a live owner."""
    with suppress(OSError, ValueError):
        pid = int(Path(plan["folder"], "pid").read_bytes())
        # runc and crun wait for `start` on a FIFO, which they remove afterwards.
        if any(Path(plan["folder"], "state").glob("*/exec.fifo")):
            return False
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())  # a zombie has none
    return False
