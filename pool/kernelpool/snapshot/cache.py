"""The snapshots in the user's cache.

KEY.snapshot is the file that sandboxes map; each pool that uses it holds a shared lock on it.
KEY.json is its record, written once the self-test has passed, or the reason why there is none. It
is locked while it is read or the snapshot is made, and its time is that of the last use.
"""

from __future__ import annotations

import asyncio
import json
import os
import stat
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from ..cache import cache_folder
from .recipe import Contents, NoSnapshot, SnapshotFailed, boot_id

MOST_UNUSED = 8
UNUSED_SECONDS = 7 * 24 * 3600
RETRY_SECONDS = 600  # after a failure; a refusal stands until the key changes
WAIT_SECONDS = 600  # for another process, which may have been suspended while it made one
_POLL_SECONDS = 0.05


class Snapshot:
    """A file that `prune` leaves alone until this is closed."""

    def __init__(self, path: Path, stamp: list[int], contents: Contents) -> None:
        self.path, self.contents, self._stamp = path, contents, stamp
        self._file = path.open("rb")
        _try_lock(self._file, shared=True)

    def is_intact(self) -> bool:
        return _stamp(self.path) == self._stamp

    def distrust(self) -> None:
        """Have the next pool make it again. This changes only the time of the file that is open."""
        with suppress(OSError):
            os.utime(self._file.fileno())

    def close(self) -> None:
        self._file.close()


class Entry:
    """One key's files, while its lock is held."""

    def __init__(self, record: IO[bytes]) -> None:
        self._record = record
        self.path = Path(record.name).with_suffix(".snapshot")

    def read(self) -> dict[str, Any]:
        self._record.seek(0)
        with suppress(ValueError):
            if isinstance(record := json.load(self._record), dict):
                return record
        return {}

    def find(self) -> Snapshot | None:
        """None if it has yet to be made, or made again."""
        record = self.read()
        os.utime(self._record.fileno())
        with suppress(KeyError, TypeError):
            if "refused" in record:
                raise NoSnapshot(record["refused"])
            if "failed" in record and time.time() < record["at"] + RETRY_SECONDS:
                raise SnapshotFailed(record["failed"])
            if record["stamp"] == _stamp(self.path):
                return Snapshot(self.path, record["stamp"], Contents(**record["contents"]))
        return None

    def create(self) -> IO[bytes]:
        """A new file, as running sandboxes may map the old one. Their user may run it."""
        self.discard()
        file = self.path.open("xb")
        self.path.chmod(0o555)
        return file

    def keep(self, contents: Contents) -> Snapshot:
        stamp = _stamp(self.path)
        self._write(stamp=stamp, contents=asdict(contents))
        return Snapshot(self.path, stamp, contents)

    def discard(self, why: NoSnapshot | None = None) -> None:
        with suppress(FileNotFoundError):
            # Podman makes a folder in the place of a mount's missing source.
            (self.path.rmdir if self.path.is_dir() else self.path.unlink)()
        kind = "failed" if isinstance(why, SnapshotFailed) else "refused"
        self._write(**{kind: str(why), "at": time.time()} if why else {})

    def _write(self, **record: Any) -> None:
        self._record.truncate(0)
        self._record.write(json.dumps(record | {"boot_id": boot_id()}).encode())


@asynccontextmanager
async def entry(key: str) -> AsyncIterator[Entry]:
    """Waits for whoever is making it. The system releases the lock of one who is killed."""
    path, deadline = _usable_folder() / f"{key}.json", time.monotonic() + WAIT_SECONDS
    while True:
        with _locked(path) as record:
            if record:
                yield Entry(record)
                return
        if time.monotonic() > deadline:
            raise SnapshotFailed(f"another process has had {path} locked for {WAIT_SECONDS} s")
        await asyncio.sleep(_POLL_SECONDS)


def prune() -> list[Path]:
    """Remove those that no pool has open and that are from an earlier boot, old, or too many."""
    if sys.platform != "linux":
        return []
    used = {}
    with suppress(NoSnapshot, FileNotFoundError):  # this user has no cache
        for path in _folder().glob("*.json"):
            with suppress(FileNotFoundError):
                used[path] = path.stat().st_mtime
    removed, kept = [], 0
    for path in sorted(used, key=used.__getitem__, reverse=True):
        with _locked(path) as record, ExitStack() as stack:
            if not record:
                continue
            found = Entry(record)
            exists = found.path.is_file()
            if exists and not _try_lock(stack.enter_context(found.path.open("rb"))):
                continue
            facts = found.read()
            current = (
                facts.get("boot_id") == boot_id() and time.time() - used[path] < UNUSED_SECONDS
            )
            whole = not exists or facts.get("stamp") == _stamp(found.path)
            if current and whole and kept < MOST_UNUSED:
                kept += exists
                continue
            found.discard()
            path.unlink()
            removed += [found.path] * exists
    return removed


def _folder(create: bool = False) -> Path:
    """Whoever could write in it, or rename a folder above it, would choose what sandboxes run."""
    try:
        folder = cache_folder() / "snapshots"
    except RuntimeError:
        raise NoSnapshot("this user has no home for a cache; set XDG_CACHE_HOME") from None
    if create:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    folder = folder.resolve()
    for each in (folder, *folder.parents):
        status = each.stat()
        if each == folder:
            owners, others = {os.geteuid()}, 0o022
        else:
            # Where each user has a group of their own, the usual umask lets that group write.
            owners, others = {os.geteuid(), 0}, 0o002 if status.st_gid == os.getegid() else 0o022
            if status.st_mode & stat.S_ISVTX:
                others = 0
        if status.st_uid not in owners or status.st_mode & others:
            fix = "fix its owner and mode, or set XDG_CACHE_HOME"
            raise SnapshotFailed(f"others can change {each}; {fix}")
    return folder


def _usable_folder() -> Path:
    folder = _folder(create=True)
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise NoSnapshot(f"{folder} is mounted noexec; set XDG_CACHE_HOME to another place")
    return folder


def _stamp(path: Path) -> list[int]:
    """Any change to the file changes this. A checksum would cost more than the snapshot saves."""
    try:
        status = path.stat()
    except OSError:
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode]


@contextmanager
def _locked(path: Path) -> Iterator[IO[bytes] | None]:
    import fcntl

    with open(path, "a+b", buffering=0) as file:
        try:
            # With no link left, `prune` removed it just before we had the lock.
            yield file if _try_lock(file) and os.fstat(file.fileno()).st_nlink else None
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a child forked meanwhile shares the descriptor


def _try_lock(file: IO[bytes], shared: bool = False) -> bool:
    import fcntl

    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
