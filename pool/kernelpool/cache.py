"""The user's cache folder, and the lock that lets one builder at a time make an image."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_folder() -> Path:
    """Raises RuntimeError if the user has no home."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernelpool").absolute()


@contextmanager
def exclusive(name: str, on_wait: Callable[[], None]) -> Iterator[bool]:
    """Hold the lock `name`. The system releases it if the holder is killed.

    The lock only saves work: builds share no files and tag their image last. So where it cannot
    be had (another user or machine, a read-only home), each caller builds its own, and
    this yields False.
    """
    descriptor = _open(name)
    if descriptor is None:
        yield False
        return

    import fcntl

    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            # Some network filesystems have no locks.
            yield False
            return
        try:
            yield True
        finally:
            # Closing is not enough: a child forked meanwhile shares the descriptor.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def _open(name: str) -> int | None:
    if sys.platform == "win32":
        return None
    try:
        folder = cache_folder()
        folder.mkdir(parents=True, exist_ok=True)
        return os.open(folder / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except (OSError, RuntimeError):
        return None
