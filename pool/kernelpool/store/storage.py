"""The store's interface, and what its implementations share. Every method blocks.

A key is known here by its `home_of`. A failure is an OSError.
"""

from __future__ import annotations

import contextlib
import errno
import re
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace

from ..arguments import LeaseArguments
from ..config import Settings
from ..errors import KeyInUse
from ..limits import format_size, parse_size
from ..session.recovery.checkpoint import SavedState
from ..session.recovery.record import Status
from ..tasks import log
from .content import Read, StoredBlob
from .head import Contents, Head, read
from .manifest import Manifest, Ref
from .packer import Packer

HOME = re.compile("[0-9a-f]{64}")
TOMBSTONE_SECONDS = 7 * 24 * 3600


class Storage(ABC):
    """Any thread may call it."""

    name: str  # for messages
    advice: str  # what to check after a failure

    def __init__(self, settings: Settings) -> None:
        self.closed = False  # which ends a `tidy`
        self._room = parse_size("store_size", settings.store_size)
        self._expiry = settings.store_expiry or float("inf")
        # So that no save has to scan. Other pools' saves are seen at the next `tidy`.
        self._sizes: OrderedDict[str, int] = OrderedDict()  # the oldest first
        self._total = 0
        self._claimed: set[str] = set()
        self._lock = threading.Lock()

    @abstractmethod
    def open(self) -> None:
        """A store that is unfit raises ValueError."""

    @abstractmethod
    def claim(self, home: str, wait: bool = True) -> Claim:
        """Become the key's owner, or raise KeyInUse."""

    @abstractmethod
    def is_claimed(self, home: str) -> bool:
        """For a caller who is not the owner."""

    @abstractmethod
    def find(self, home: str) -> Head | None:
        """Whether or not it has expired."""

    @abstractmethod
    def heads(self) -> Iterable[Head]:
        """Those that no pool has awake."""

    @abstractmethod
    def tombstone(self, home: str) -> str | None:
        """Why the key's last state went, if nobody closed it."""

    @abstractmethod
    def scan(self) -> Iterable[tuple[str, float, int]]:
        """Each key, when it was saved, and its size. It removes what failures have left behind."""

    @abstractmethod
    def shared(self, suffix: str) -> dict[str, bytes]:
        """The small files beside the keys that have this suffix, by name."""

    @abstractmethod
    def share(self, name: str, data: bytes, *, replace: bool) -> bytes:
        """Write such a file, and give what it then holds."""

    def leave(self) -> None:  # noqa: B027 - a folder has nothing to do
        """The last call, once every claim is closed."""

    def head(self, home: str) -> Head | None:
        """It drops a state that has expired."""
        return self.unless_expired(home, self.find(home))

    def unless_expired(self, home: str, head: Head | None) -> Head | None:
        return None if head and self._expired(home, head.saved_at) else head

    def _expired(self, home: str, saved_at: float) -> bool:
        return time.time() - saved_at > self._expiry and self._drop(home, self._expiry)

    def key_in_use(self) -> KeyInUse:
        return KeyInUse(
            f"Another pool on the store {self.name} has this key's session. Use that pool, or wait "
            "until the session sleeps or that pool ends."
        )

    def set_claimed(self, home: str, claimed: bool) -> None:
        with self._lock:
            (self._claimed.add if claimed else self._claimed.discard)(home)

    def check_room(self, home: str, size: int) -> None:
        """Sleeping sessions can be dropped to make room, but those that are awake cannot."""
        with self._lock:
            others = sum(self._sizes.get(each, 0) for each in self._claimed if each != home)
        if size + others > self._room:
            beside = f" beside {format_size(others)} of sessions that are awake" * bool(others)
            raise OSError(errno.EDQUOT, f"{format_size(size)}{beside} is more than store_size")

    def set_size(self, home: str, size: int | None) -> None:
        with self._lock:
            self._total += (size or 0) - self._sizes.pop(home, 0)
            if size is not None:
                self._sizes[home] = size

    def after_save(self) -> None:
        self._make_room()

    def _make_room(self) -> None:
        """Drop the oldest states until the rest fit."""
        tried: set[str] = set()
        while self._total > self._room:
            with self._lock:
                free = (h for h in self._sizes if h not in self._claimed and h not in tried)
                if not (oldest := next(free, None)):
                    return
            tried.add(oldest)
            self._drop(oldest)

    def _drop(self, home: str, age: float = float("-inf")) -> bool:
        try:
            if not self.find(home):  # another pool has deleted it
                self.set_size(home, None)
                return True
            with contextlib.closing(self.claim(home, wait=False)) as claim:
                if claim.head and time.time() - claim.head.saved_at <= age:  # saved meanwhile
                    return False
                claim.delete("dropped" if claim.head else None)
        except KeyInUse:
            return False
        except OSError as error:
            log.warning("an old state could not be dropped from the store: %s", error)
            return False
        return True

    def tidy(self) -> None:
        """Measure every state, and drop those that have expired or do not fit."""
        with self._lock:
            before = dict(self._sizes)
        found: dict[str, tuple[float, int]] = {}
        for home, saved_at, size in self.scan():
            if self.closed:
                return
            if not self._expired(home, saved_at):
                found[home] = (saved_at, size + found.get(home, (0, 0))[1])
        sizes = OrderedDict((home, found[home][1]) for home in sorted(found, key=found.__getitem__))
        with self._lock:
            for home, size in self._sizes.items():
                if home in self._claimed or before.get(home) != size:  # saved during the scan
                    sizes[home] = size
                    sizes.move_to_end(home)
            self._sizes, self._total = sizes, sum(sizes.values())
        self._make_room()


class Claim(ABC):
    """The ownership of one key, and the only way to write under it. One thread uses it at a time.

    No write of a former owner takes effect once the key has another.
    """

    def __init__(
        self,
        storage: Storage,
        home: str,
        head: Head | None,
        contents: Contents,
        jobs: dict[str, int],
    ) -> None:
        self.head = head  # as it was found
        self.contents = contents
        self.lost: Future[None] = Future()  # done if the key passes to another pool meanwhile
        self._storage, self._home = storage, home
        self._jobs = jobs  # the size of each, by id
        self._manifest = head.manifest if head else None
        self._blobs = self._manifest.blobs if self._manifest else {}
        self._unlisted: set[str] = set()  # blobs that we have written, and the manifest lacks
        self._in_use: weakref.WeakValueDictionary[str, StoredBlob] = weakref.WeakValueDictionary()
        self._packer: Packer | None = None
        storage.set_claimed(home, True)

    @abstractmethod
    def mark(self, status: Status) -> None:
        """Once it is marked as awake, the state in the store may be behind the session's."""

    @abstractmethod
    def delete(self, reason: str | None = None) -> None:
        """The state and the key. With a `reason`, the key's next session is told of it."""

    @abstractmethod
    def close(self, status: Status | None = None) -> None:
        """Stop being the owner, and leave this mark. It raises nothing, and may be repeated."""

    @abstractmethod
    def _begin_save(self) -> None: ...

    @abstractmethod
    def _write_blob(self, name: str, data: bytes) -> None: ...

    @abstractmethod
    def _write_manifest(self, manifest: Manifest | None) -> None:
        """In one step, which calls `_listed` once it may have taken effect. None removes it."""

    @abstractmethod
    def _write_job(self, id: str, record: bytes | None) -> None: ...

    @abstractmethod
    def _keep_only(self, blobs: set[str], *, failed: bool) -> None:
        """Remove every other blob."""

    def check(self) -> None:  # noqa: B027 - a folder's lock lasts as long as its process
        """Raise if the key may have passed to another pool. This one does not block."""

    def has(self, ref: Ref) -> bool:
        return ref.name in self._blobs or ref.name in self._unlisted

    def read(self, ref: Ref) -> bytes:
        try:
            return read(self.contents, ref)
        except ValueError as error:
            raise OSError(errno.EIO, "one of its files is missing or corrupt") from error

    def put(self, data: bytes) -> Ref:
        if not self.has(ref := Ref.of(data)):
            self._write_blob(ref.name, data)
            self._unlisted.add(ref.name)
        return ref

    def use(self, ref: Ref, read: Read) -> StoredBlob:
        """No save removes the blob while this is alive, whether or not its state refers to it."""
        return self._in_use.setdefault(ref.name, StoredBlob(ref, read))

    def save(self, key: str, lease: str, state: SavedState) -> None:
        """The blobs that are new, and then the manifest. A failure leaves the earlier state."""
        self._begin_save()
        self._storage.check_room(self._home, state.size)
        try:
            self._packer = self._packer or Packer(self)
            self._write_manifest(manifest := self._packer.pack(key, lease, state))
        except BaseException:
            self._packer = None
            self.remove_unused()
            raise
        self._remove_unused(failed=False)
        self._storage.set_size(self._home, len(manifest.encode()) + self._size())
        self._storage.after_save()

    def copy(self, manifest: Manifest, read: Callable[[Ref], bytes]) -> None:
        """Save another store's state as it is."""
        for name, size in manifest.blobs.items():
            self.put(read(Ref(name, size)))
        self._write_manifest(manifest)

    def amend(self, arguments: LeaseArguments) -> None:
        """Save the same state again, with these arguments. It then counts as just saved."""
        if manifest := self._manifest:
            self._begin_save()
            about = manifest.about | {"arguments": arguments.given()}
            self._write_manifest(manifest := replace(manifest, about=about))
            self._storage.set_size(self._home, len(manifest.encode()) + self._size())

    def _listed(self, manifest: Manifest | None) -> None:
        self._manifest = manifest
        self._unlisted.update(self._blobs)
        self._blobs = manifest.blobs if manifest else {}
        self._unlisted.difference_update(self._blobs)

    def save_job(self, id: str, record: bytes | None) -> None:
        self._write_job(id, record)
        if record is None:
            self._jobs.pop(id, None)
        else:
            self._jobs[id] = len(record)
        self._storage.set_size(self._home, self._size())

    def _size(self) -> int:
        return sum(self._blobs.values()) + sum(self._jobs.values())

    def remove_unused(self) -> None:
        """After a failure, give back the room."""
        with contextlib.suppress(OSError):
            self._remove_unused(failed=True)

    def _remove_unused(self, *, failed: bool) -> None:
        self._unlisted.intersection_update(list(self._in_use))
        self._keep_only({*self._blobs, *self._unlisted}, failed=failed)

    def remove_unlisted(self) -> None:
        """Even the blobs that are in use: no later state refers to one."""
        self._in_use.clear()
        self._remove_unused(failed=False)

    def clear(self) -> None:
        """Delete the state and keep the key. Unlike saving an empty one, this needs no room."""
        self._write_manifest(None)
        self._packer = None
        self._remove_unused(failed=False)
        self._storage.set_size(self._home, self._size())

    def give_back(self) -> None:
        """Leave the key as it was found, for a session that did not wake after all."""
        if not self.head:
            with contextlib.suppress(OSError):
                self.delete()
        self.close("asleep" if self.head and self.head.status == "asleep" else None)
