"""A store in a folder. Every method blocks. Any thread may call those of the folder."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import hashlib
import io
import os
import re
import secrets
import shutil
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..config import Settings
from ..errors import KeyInUse
from ..limits import format_size, parse_size
from ..session.recovery import checkpoint
from ..session.recovery.checkpoint import PARTIAL_PREFIX, SavedState
from ..session.recovery.record import Status
from ..tasks import log
from .content import Read, StoredBlob, cutter
from .manifest import Damaged, Manifest, Ref, check_blob, unpack
from .packer import Packer

_HASH = re.compile("[0-9a-f]{64}")
_FORMAT_1 = (".asleep", ".awake")
_JOB = "job-"
_PARTIAL_SECONDS = 3600
_TOMBSTONE_SECONDS = 7 * 24 * 3600
_LOCK_SECONDS = 0.25  # a reader, or another pool's clean-up, holds a lock for a moment

_claims: weakref.WeakSet[Claim] = weakref.WeakSet()


def _drop_locks() -> None:
    """A forked child would go on holding them after their owner has died."""
    for claim in _claims:
        claim.lock.close()


os.register_at_fork(after_in_child=_drop_locks)


@dataclass(frozen=True)
class Head:
    """What a key has in the store. With no manifest and no error, nothing was ever saved."""

    lease: str
    status: Status
    manifest: Manifest | None = None
    format_1: Path | None = None
    error: str | None = None


def _unreadable(path: Path, problem: Damaged) -> str:
    return f"{path} {problem} It was left as it is; closing the key's session deletes it."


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


class Folder:
    def __init__(self, settings: Settings) -> None:
        self.path = Path(settings.store or "").expanduser().absolute()
        self.closed = False
        self._room = parse_size("store_size", settings.store_size)
        self._expiry = settings.store_expiry or float("inf")
        # So that no save has to scan. Other pools' saves are seen at the next `tidy`.
        self._sizes: OrderedDict[Path, int] = OrderedDict()  # the oldest first
        self._total = 0
        self._claimed: set[Path] = set()
        self._lock = threading.Lock()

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

    def home(self, key: str) -> Path:
        return self.path / hashlib.sha256(key.encode()).hexdigest()

    def head(self, home: Path) -> Head | None:
        """It drops a state that has expired."""
        saved_at = _saved_at(home)
        if saved_at is None or (time.time() - saved_at > self._expiry and self._drop(home)):
            return None
        return _head(home)

    def heads(self) -> Iterator[Head]:
        """Those that no pool has awake."""
        for home in self.path.iterdir():
            if _HASH.fullmatch(home.name) and not is_claimed(home) and (head := self.head(home)):
                yield head

    def read(self, home: Path, ref: Ref) -> bytes:
        try:
            return check_blob(ref, (home / ref.name).read_bytes())
        except FileNotFoundError:
            raise ValueError(_unreadable(home / ref.name, Damaged("is missing."))) from None
        except Damaged as problem:
            raise ValueError(_unreadable(home / ref.name, problem)) from None

    def load(
        self,
        home: Path,
        head: Head,
        *,
        whole: bool = True,
        leave: Callable[[Ref], StoredBlob] | None = None,
    ) -> SavedState | None:
        """With `leave`, the files refer to the blobs that it gives, and none of those is read."""
        if head.error:
            raise ValueError(head.error)
        if not head.manifest:
            return checkpoint.read(head.format_1) if head.format_1 else None
        content = cutter(list(map(leave, head.manifest.streams["data"]))) if leave else None
        try:
            return unpack(head.manifest, partial(self.read, home), whole=whole, content=content)
        except Damaged as problem:
            raise ValueError(_unreadable(home / "manifest", problem)) from None

    def jobs(self, home: Path) -> list[bytes]:
        return [path.read_bytes() for path in home.glob(f"{_JOB}*")]

    def tombstone(self, home: Path) -> str | None:
        """Why the key's last state went, if nobody closed it."""
        try:
            reason = home.with_suffix(".gone").read_bytes()
        except FileNotFoundError:
            return None
        return "stored_lifetime" if reason == b"lifetime" else "dropped"

    def set_claimed(self, home: Path, claimed: bool) -> None:
        with self._lock:
            (self._claimed.add if claimed else self._claimed.discard)(home)

    def check_room(self, home: Path, size: int) -> None:
        """Sleeping sessions can be dropped to make room, but those that are awake cannot."""
        with self._lock:
            others = sum(self._sizes.get(each, 0) for each in self._claimed if each != home)
        if size + others > self._room:
            beside = f" beside {format_size(others)} of sessions that are awake" * bool(others)
            raise OSError(errno.EDQUOT, f"{format_size(size)}{beside} is more than store_size")

    def set_size(self, home: Path, size: int | None) -> None:
        with self._lock:
            self._total += (size or 0) - self._sizes.pop(home, 0)
            if size is not None:
                self._sizes[home] = size

    def make_room(self) -> None:
        """Drop the oldest states until the rest fit."""
        tried: set[Path] = set()
        while self._total > self._room:
            with self._lock:
                free = (h for h in self._sizes if h not in self._claimed and h not in tried)
                if not (oldest := next(free, None)):
                    return
            tried.add(oldest)
            self._drop(oldest)

    def _drop(self, home: Path) -> bool:
        try:
            if _saved_at(home) is None:  # another pool has deleted it
                self.set_size(home, None)
            else:
                with contextlib.closing(Claim(self, home, wait=False)) as claim:
                    claim.delete("dropped")
        except KeyInUse:
            return False
        except OSError as error:
            log.warning("an old state could not be dropped from the store: %s", error)
            return False
        return True

    def tidy(self) -> None:
        """Measure every state, and drop those that have expired or do not fit. Only our files."""
        with self._lock:
            before = dict(self._sizes)
        now = time.time()
        found: dict[Path, tuple[float, int]] = {}
        for path in self.path.iterdir():
            if self.closed:
                return
            with contextlib.suppress(FileNotFoundError):  # another pool may share the folder
                if path.name.startswith(PARTIAL_PREFIX):
                    if path.is_dir():  # its deletion was cut short
                        shutil.rmtree(path)
                    elif now - path.stat().st_mtime > _PARTIAL_SECONDS:
                        path.unlink()
                elif _HASH.fullmatch(path.stem) and path.suffix == ".gone":
                    if now - path.stat().st_mtime > _TOMBSTONE_SECONDS:
                        path.unlink()
                elif _HASH.fullmatch(path.stem) and path.suffix in ("", *_FORMAT_1):
                    home = path.with_suffix("")
                    saved_at = _saved_at(home) or now
                    if now - saved_at <= self._expiry or not self._drop(home):
                        files = [path] if path.suffix else path.iterdir()
                        size = sum(file.stat().st_size for file in files)
                        found[home] = (saved_at, size + found.get(home, (0, 0))[1])
        sizes = OrderedDict((home, found[home][1]) for home in sorted(found, key=found.__getitem__))
        with self._lock:
            for home, size in self._sizes.items():
                if home in self._claimed or before.get(home) != size:  # saved during the scan
                    sizes[home] = size
                    sizes.move_to_end(home)
            self._sizes, self._total = sizes, sum(sizes.values())
        self.make_room()


def _saved_at(home: Path) -> float | None:
    for path in (home / "manifest", *map(home.with_suffix, _FORMAT_1), home):
        with contextlib.suppress(FileNotFoundError):
            return path.stat().st_mtime
    return None


def _head(home: Path) -> Head | None:
    def made_up(path: Path, stamp: object) -> str:
        """The same id each time, for a state that holds none."""
        return hashlib.sha256(f"{path.stem} {stamp}".encode()).hexdigest()[:16]

    unsaved = (home / "unsaved").exists()
    status: Status = "unsaved" if unsaved else "asleep" if (home / "asleep").exists() else "awake"
    with contextlib.suppress(FileNotFoundError):
        data = (path := home / "manifest").read_bytes()
        try:
            manifest = Manifest.decode(data)
        except Damaged as problem:
            return Head(made_up(home, data), status, error=_unreadable(path, problem))
        return Head(manifest.lease, status, manifest)
    for path in map(home.with_suffix, _FORMAT_1):
        with contextlib.suppress(FileNotFoundError):
            lease = made_up(path, path.stat().st_mtime_ns)
            is_whole = path.suffix == ".asleep" and not unsaved
            return Head(lease, "asleep" if is_whole else status, format_1=path)
    with contextlib.suppress(FileNotFoundError):
        return Head(made_up(home, (home / "lock").stat().st_mtime_ns), status)
    return None


def is_claimed(home: Path) -> bool:
    try:
        with open(home / "lock", "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def key_in_use(folder: Folder) -> KeyInUse:
    return KeyInUse(
        f"Another pool on the store {folder.path} has this key's session. Use that pool, or wait "
        "until the session sleeps or that pool ends."
    )


class Claim:
    """The ownership of one key, and the only way to write under it. One thread uses it at a time.

    It is a lock that the operating system lets go of when its owner dies, so no former owner can
    be alive to write.
    """

    lock: io.FileIO

    def __init__(self, folder: Folder, home: Path, wait: bool = True) -> None:
        self._folder, self._home = folder, home
        deadline = time.monotonic() + _LOCK_SECONDS * wait
        while not self._try_lock():
            if time.monotonic() >= deadline:
                raise key_in_use(folder)
            time.sleep(0.01)
        try:
            head = _head(home)
            self._jobs = {path.name: path.stat().st_size for path in home.glob(f"{_JOB}*")}
        except OSError:
            self.lock.close()
            raise
        has_state = head and (head.manifest or head.format_1 or head.error)
        self.head = head if has_state or not self._made else None  # as it was found
        self._blobs = head.manifest.blobs if head and head.manifest else {}
        self._unlisted: set[str] = set()  # blobs that we have written, and the manifest lacks
        self._in_use: weakref.WeakValueDictionary[str, StoredBlob] = weakref.WeakValueDictionary()
        self._packer: Packer | None = None
        folder.set_claimed(home, True)

    def _try_lock(self) -> bool:
        path = self._home / "lock"
        self._home.mkdir(0o700, exist_ok=True)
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
            return os.path.samestat(os.fstat(self.lock.fileno()), os.stat(self._home / "lock"))
        return False

    def mark_awake(self) -> None:
        """From now on, the state in the store may be behind the session's."""
        with contextlib.suppress(FileNotFoundError):
            self._home.with_suffix(".asleep").replace(self._home.with_suffix(".awake"))
        (self._home / "asleep").unlink(missing_ok=True)
        _sync_folder(self._home)
        _sync_folder(self._folder.path)

    def mark(self, status: Status) -> None:
        """An empty file, which a full disk still has room for."""
        (self._home / status).touch(0o600)

    def unmark_awake(self) -> None:
        """For a key whose session did not wake after all."""
        if not self.head:
            self.delete()
        elif self.head.status == "asleep":
            self.mark("asleep")

    def has(self, ref: Ref) -> bool:
        return ref.name in self._blobs or ref.name in self._unlisted

    def read(self, ref: Ref) -> bytes:
        try:
            return self._folder.read(self._home, ref)
        except ValueError as error:
            raise OSError(errno.EIO, "one of its files is missing or corrupt") from error

    def put(self, data: bytes) -> Ref:
        if not self.has(ref := Ref.of(data)):
            _write(self._home / ref.name, data)
            self._unlisted.add(ref.name)
        return ref

    def use(self, ref: Ref, read: Read) -> StoredBlob:
        """No save removes the blob while this is alive, whether or not its state refers to it."""
        return self._in_use.setdefault(ref.name, StoredBlob(ref, read))

    def save(self, key: str, lease: str, state: SavedState, *, afresh: bool = False) -> None:
        """The blobs that are new, and then the manifest. A failure leaves the earlier state.

        `afresh` says that no later state refers to a blob from before.
        """
        home = self._home
        if not self._is_current():
            raise OSError(errno.ENOENT, "the key's folder was removed from it")
        home.with_suffix(".gone").unlink(missing_ok=True)
        self._folder.check_room(home, state.size)
        try:
            self._packer = self._packer or Packer(self)
            manifest = self._packer.pack(key, lease, state)
            _sync_folder(home)
            _write(home / "manifest", encoded := manifest.encode())
            self._unlisted.update(self._blobs)
            self._blobs = manifest.blobs
            self._unlisted.difference_update(self._blobs)
            _sync_folder(home)
        except BaseException:
            self._packer = None
            self.remove_unused()
            raise
        if afresh:
            self._in_use.clear()
        self._remove_all_but()
        for path in map(home.with_suffix, _FORMAT_1):
            path.unlink(missing_ok=True)
        self._folder.set_size(home, len(encoded) + self._size())
        self._folder.make_room()

    def save_job(self, id: str, record: bytes | None) -> None:
        path = self._home / f"{_JOB}{id}"
        if record is None:
            path.unlink(missing_ok=True)
            self._jobs.pop(path.name, None)
        else:
            _write(path, record)
            self._jobs[path.name] = len(record)
        _sync_folder(self._home)
        self._folder.set_size(self._home, self._size())

    def _size(self) -> int:
        return sum(self._blobs.values()) + sum(self._jobs.values())

    def remove_unused(self) -> None:
        """After a failure, give back the room."""
        with contextlib.suppress(OSError):
            self._remove_all_but("unsaved")

    def _remove_all_but(self, *names: str) -> None:
        self._unlisted.intersection_update(list(self._in_use))
        kept = {"lock", "manifest", *names, *self._blobs, *self._unlisted, *self._jobs}
        for name in set(os.listdir(self._home)) - kept:
            (self._home / name).unlink()

    def clear(self) -> None:
        """Delete the state and keep the key. Unlike saving an empty one, this needs no room."""
        for path in (*map(self._home.with_suffix, _FORMAT_1), self._home / "manifest"):
            path.unlink(missing_ok=True)
        self._blobs, self._unlisted, self._packer = {}, set(), None
        self._remove_all_but()
        _sync_folder(self._home)
        self._folder.set_size(self._home, self._size())

    def delete(self, reason: str | None = None) -> None:
        """The state and the key. With a `reason`, the key's next session is told of it."""
        trash = self._folder.path / f"{PARTIAL_PREFIX}{secrets.token_hex(8)}"
        if reason:
            with open(self._home.with_suffix(".gone"), "wb", opener=_private) as tombstone:
                tombstone.write(b"lifetime" * (reason == "lifetime"))
        for path in map(self._home.with_suffix, _FORMAT_1):
            path.unlink(missing_ok=True)
        with contextlib.suppress(FileNotFoundError):
            self._home.rename(trash)
        _sync_folder(self._folder.path)
        self._folder.set_size(self._home, None)
        self._unlisted.clear()
        self.close()
        shutil.rmtree(trash, ignore_errors=True)  # `tidy` removes what is left

    def close(self) -> None:
        if not self.lock.closed:
            self._packer = None
            with contextlib.suppress(OSError):  # the next owner's save removes what is left
                for name in self._unlisted:
                    (self._home / name).unlink()
            self._folder.set_claimed(self._home, False)
            self.lock.close()
