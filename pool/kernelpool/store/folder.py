"""A store in a folder."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import os
import secrets
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from ..config import Settings
from ..session.recovery.checkpoint import PARTIAL_PREFIX
from ..session.recovery.record import Status
from .head import Head, made_up_lease
from .manifest import Manifest
from .storage import HOME, TOMBSTONE_SECONDS, Claim, Storage

_FORMAT_1 = (".asleep", ".awake")
_JOB = "job-"
_PARTIAL_SECONDS = 3600
_LOCK_SECONDS = 0.25  # a reader, or another pool's clean-up, holds a lock for a moment

_claims: weakref.WeakSet[FolderClaim] = weakref.WeakSet()


def _drop_locks() -> None:
    """A forked child would go on holding them after their owner has died."""
    for claim in _claims:
        claim.lock.close()


os.register_at_fork(after_in_child=_drop_locks)


def _sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _write(path: Path, data: bytes) -> None:
    unfinished = path.with_name("partial")
    with open(unfinished, "wb", opener=_private) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    unfinished.replace(path)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class FolderContents:
    def __init__(self, path: Path) -> None:
        self._path = path

    def where(self, name: str) -> str:
        return str(self._path / name)

    def blob(self, name: str) -> bytes:
        return (self._path / name).read_bytes()

    def jobs(self) -> dict[str, bytes]:
        return {job.name[len(_JOB) :]: job.read_bytes() for job in self._path.glob(f"{_JOB}*")}


class Folder(Storage):
    advice = "Check its disk, its permissions and store_size."

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.path = Path(settings.store or "").expanduser().absolute()
        self.name = str(self.path)

    def open(self) -> None:
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            info = self.path.stat()
        except OSError as error:
            raise ValueError(f"store: {self.path} cannot be used: {error.strerror}.") from None
        if info.st_mode & 0o002 or not os.access(self.path, os.R_OK | os.W_OK | os.X_OK):
            raise ValueError(
                f"store: {self.path} must be writable by you, and not by everyone, who could "
                "put a state under any key. Give the store a folder of its own."
            )

    def claim(self, home: str, wait: bool = True) -> Claim:
        return FolderClaim(self, home, wait)

    def is_claimed(self, home: str) -> bool:
        try:
            with open(self.path / home / "lock", "rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def find(self, home: str) -> Head | None:
        path = self.path / home
        if (saved_at := _saved_at(path)) is None:
            return None
        contents, unsaved = FolderContents(path), (path / "unsaved").exists()
        status: Status = (
            "unsaved" if unsaved else "asleep" if (path / "asleep").exists() else "awake"
        )
        with contextlib.suppress(FileNotFoundError):
            return Head.of(home, (path / "manifest").read_bytes(), status, saved_at, contents)
        for file in map(path.with_suffix, _FORMAT_1):
            with contextlib.suppress(FileNotFoundError):
                lease = made_up_lease(home, file.stat().st_mtime_ns)
                is_whole = file.suffix == ".asleep" and not unsaved
                return Head(lease, "asleep" if is_whole else status, saved_at, contents, None, file)
        with contextlib.suppress(FileNotFoundError):
            lease = made_up_lease(home, (path / "lock").stat().st_mtime_ns)
            return Head(lease, status, saved_at, contents)
        return None

    def homes(self) -> list[str]:
        return sorted({path.stem for path in self.path.iterdir() if HOME.fullmatch(path.stem)})

    def heads(self) -> Iterator[Head]:
        for home in self.homes():
            if not self.is_claimed(home) and (head := self.head(home)):
                yield head

    def tombstone(self, home: str) -> str | None:
        try:
            reason = (self.path / f"{home}.gone").read_bytes()
        except FileNotFoundError:
            return None
        return "stored_lifetime" if reason == b"lifetime" else "dropped"

    def scan(self) -> Iterator[tuple[str, float, int]]:
        """It touches only our files."""
        now = time.time()
        for path in self.path.iterdir():
            with contextlib.suppress(FileNotFoundError):  # another pool may share the folder
                if path.name.startswith(PARTIAL_PREFIX):
                    if path.is_dir():  # its deletion was cut short
                        shutil.rmtree(path)
                    elif now - path.stat().st_mtime > _PARTIAL_SECONDS:
                        path.unlink()
                elif HOME.fullmatch(path.stem) and path.suffix == ".gone":
                    if now - path.stat().st_mtime > TOMBSTONE_SECONDS:
                        path.unlink()
                elif HOME.fullmatch(path.stem) and path.suffix in ("", *_FORMAT_1):
                    files = [path] if path.suffix else path.iterdir()
                    size = sum(file.stat().st_size for file in files)
                    yield path.stem, _saved_at(path.with_suffix("")) or now, size

    def shared(self, suffix: str) -> dict[str, bytes]:
        files = (file for file in self.path.iterdir() if file.suffix == suffix)
        return {file.name: file.read_bytes() for file in files}

    def share(self, name: str, data: bytes, *, replace: bool) -> bytes:
        path = self.path / name
        if replace or not path.exists():
            # Pools may write the same one at once, so each has a partial file of its own.
            descriptor, partial = tempfile.mkstemp(dir=self.path, prefix=PARTIAL_PREFIX)
            try:
                with open(descriptor, "wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(descriptor)
                with contextlib.suppress(FileExistsError):
                    (os.replace if replace else os.link)(partial, path)
            finally:
                Path(partial).unlink(missing_ok=True)
        return path.read_bytes()


def _saved_at(path: Path) -> float | None:
    for file in (path / "manifest", *map(path.with_suffix, _FORMAT_1), path):
        with contextlib.suppress(FileNotFoundError):
            return file.stat().st_mtime
    return None


class FolderClaim(Claim):
    """A lock that the operating system lets go of when its owner dies, so no former owner can be
    alive to write."""

    lock: io.FileIO

    def __init__(self, folder: Folder, home: str, wait: bool) -> None:
        self._path = path = folder.path / home
        deadline = time.monotonic() + _LOCK_SECONDS * wait
        while not self._try_lock():
            if time.monotonic() >= deadline:
                raise folder.key_in_use()
            time.sleep(0.01)
        try:
            head = folder.find(home)
            jobs = {job.name[len(_JOB) :]: job.stat().st_size for job in path.glob(f"{_JOB}*")}
        except OSError:
            self.lock.close()
            raise
        has_state = head and (head.manifest or head.format_1 or head.error)
        found = head if has_state or not self._made else None
        super().__init__(folder, home, found, FolderContents(path), jobs)

    def _try_lock(self) -> bool:
        path = self._path / "lock"
        self._path.mkdir(0o700, exist_ok=True)
        self._made = not path.exists()
        # Locally, a descriptor for writing would keep the disk from being remounted read-only.
        # NFS takes no other.
        for mode in (os.O_RDONLY, os.O_RDWR):
            try:
                self.lock = io.FileIO(os.open(path, mode | os.O_CREAT, 0o600))
            except FileNotFoundError:
                return False
            _claims.add(self)
            try:
                fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if self._is_current():  # else the key was deleted as we opened it
                    return True
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EBADF):
                    self.lock.close()
                    raise
            self.lock.close()
        return False

    def _is_current(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self.lock.fileno()), os.stat(self._path / "lock"))
        return False

    def mark(self, status: Status) -> None:
        if status != "awake":  # an empty file, which a full disk still has room for
            return (self._path / status).touch(0o600)
        with contextlib.suppress(FileNotFoundError):
            self._path.with_suffix(".asleep").replace(self._path.with_suffix(".awake"))
        (self._path / "asleep").unlink(missing_ok=True)
        _sync_folder(self._path)
        return _sync_folder(self._path.parent)

    def _begin_save(self) -> None:
        if not self._is_current():
            raise OSError(errno.ENOENT, "the key's folder was removed from it")
        self._path.with_suffix(".gone").unlink(missing_ok=True)

    def _write_blob(self, name: str, data: bytes) -> None:
        _write(self._path / name, data)

    def _write_manifest(self, manifest: Manifest | None) -> None:
        if manifest:
            _sync_folder(self._path)
            _write(self._path / "manifest", manifest.encode())
        else:
            self._remove_format_1()
            (self._path / "manifest").unlink(missing_ok=True)
        self._listed(manifest)
        _sync_folder(self._path)
        self._remove_format_1()

    def _remove_format_1(self) -> None:
        for path in map(self._path.with_suffix, _FORMAT_1):
            path.unlink(missing_ok=True)

    def _write_job(self, id: str, record: bytes | None) -> None:
        path = self._path / f"{_JOB}{id}"
        if record is None:
            path.unlink(missing_ok=True)
        else:
            _write(path, record)
        _sync_folder(self._path)

    def _keep_only(self, blobs: set[str], *, failed: bool) -> None:
        kept = {"lock", "manifest", *blobs, *(["unsaved"] if failed else [])}
        for name in set(os.listdir(self._path)) - kept:
            if not name.startswith(_JOB):
                (self._path / name).unlink()

    def delete(self, reason: str | None = None) -> None:
        trash = self._path.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(8)}")
        if reason:
            with open(self._path.with_suffix(".gone"), "wb", opener=_private) as tombstone:
                tombstone.write(b"lifetime" * (reason == "lifetime"))
        self._remove_format_1()
        with contextlib.suppress(FileNotFoundError):
            self._path.rename(trash)
        _sync_folder(self._path.parent)
        self._storage.set_size(self._home, None)
        self._unlisted.clear()
        self.close()
        shutil.rmtree(trash, ignore_errors=True)  # `scan` removes what is left

    def close(self, status: Status | None = None) -> None:
        if not self.lock.closed:
            self._packer = None
            with contextlib.suppress(OSError):  # then it is taken for one whose owner was killed
                if status in ("asleep", "unsaved"):
                    self.mark(status)
            with contextlib.suppress(OSError):  # the next owner's save removes what is left
                for name in self._unlisted:
                    (self._path / name).unlink()
            self._storage.set_claimed(self._home, False)
            self.lock.close()
