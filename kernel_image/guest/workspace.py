"""The file operations that the host asks of the supervisor. Each is one bounded step."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator
from itertools import islice

from . import frames
from .memory import mapped_files
from .spill import PARTIAL, is_temporary

PAGE_ROWS = 10_000
PAGE_BYTES = 2 * 2**20  # of paths

_TICK_NS = 20_000_000
_WORTH_A_TICK = 4 * 2**20
_MAX_LISTINGS = 16

Answer = tuple[dict[str, int], bytes]
Found = Iterator[tuple[str, os.stat_result]]


def names_in(folder: str, most: int) -> list[str]:
    try:
        with os.scandir(folder) as listing:
            return [entry.name for entry in islice(listing, most)]
    except OSError:
        return []


def walk(
    top: str,
    max_path: int,
    on_folder: Callable[[str], object] | None = None,
    deep: bool = True,
    mounts: Collection[str] = (),
) -> Found:
    """Everything under `top`, by relative path. It follows no link and enters no other mount.

    `mounts` are those that may be of the same device.
    """
    device = os.stat(top).st_dev
    pending = [""]
    while pending:
        prefix = pending.pop()
        if on_folder:
            on_folder(f"{top}/{prefix}")
        for name in names_in(f"{top}/{prefix}", 500_000):
            if is_temporary(name):
                continue
            path = prefix + name
            try:
                info = os.lstat(f"{top}/{path}")
            except OSError:
                continue
            if stat.S_ISDIR(info.st_mode):
                if info.st_dev != device or f"{top}/{path}" in mounts:
                    continue
                if deep and len(path) < max_path:
                    pending.append(path + "/")
            yield path, info


class Rows:
    """Makes the rows of a listing: [path, mode, size, mtime, stamp].

    The stamp differs after any change, and is 0 if that cannot be said. It is odd while a process
    can write the file through a memory map, as not every such write changes it.
    """

    def __init__(self, folder: str, with_maps: bool = True) -> None:
        self._folder = folder
        self._has_waited = False
        self.mapped: set[str] = set()
        prefix = os.fsencode(f"{folder}/")
        for maps in mapped_files(prefix) if with_maps else ():
            for access, _, path in maps:
                if b"w" in access and b"s" in access:
                    self.mapped.add(os.fsdecode(path[len(prefix) :]))

    def of(self, path: str, info: os.stat_result | None) -> list[str | int]:
        if not info:
            return [path, 0, 0, 0, 0]
        # No program can set ctime, but two writes within a tick of the clock share one.
        is_settled = 0 < info.st_ctime_ns < time.time_ns() - _TICK_NS
        if not is_settled and info.st_size >= _WORTH_A_TICK and path and not self._has_waited:
            self._has_waited = True
            time.sleep(_TICK_NS / 1e9)  # or the host would read all of it a second time
            with contextlib.suppress(OSError):
                return self.of(path, os.lstat(f"{self._folder}/{path}"))
        stamp = info.st_ctime_ns & ~1 | (path in self.mapped) if is_settled else 0
        return [path, info.st_mode, info.st_size, min(max(info.st_mtime_ns, 0), 2**63 - 1), stamp]


def _error(code: int, message: str | None = None) -> OSError:
    return OSError(code, message or os.strerror(code))


class Workspace:
    def __init__(self, root: str, max_files: int, max_path: int, mounts: Collection[str]) -> None:
        self._root = root
        self._mounts = mounts
        self._max_files = max_files
        self._max_path = max_path
        self._listings: dict[int, Iterator[Answer]] = {}
        self._last_listing = 0

    def _resolve(self, path: str) -> str:
        unlock_folder(self._root)
        real = os.path.realpath(f"{self._root}/{path}")
        if real != self._root and not real.startswith(self._root + "/"):
            raise _error(errno.EACCES, f"It is a link that leaves {self._root}")
        return real

    def list(self, path: str, deep: bool, unlock: bool = False) -> Answer:
        """The first page of a folder's contents, or a file's own row."""
        real = self._resolve(path)
        if unlock:
            unlock_folder(real)
        info = os.stat(real)
        if stat.S_ISDIR(info.st_mode):
            found = walk(
                real, self._max_path, unlock_folder if unlock else None, deep, self._mounts
            )
        else:
            found = iter([("", info)])
        if len(self._listings) >= _MAX_LISTINGS:  # the host has given the oldest up
            del self._listings[min(self._listings)]
        self._last_listing += 1
        self._listings[self._last_listing] = self._pages(real, found, deep and not path, unlock)
        return self.more(self._last_listing)

    def more(self, listing: int) -> Answer:
        """A listing's next page. Each but the last names the listing as `more`."""
        if not (pages := self._listings.pop(listing, None)):
            raise _error(errno.EAGAIN, "Too many listings are being made at once")
        meta, body = next(pages)
        if "skipped" in meta:
            return meta, body
        self._listings[listing] = pages
        return {"more": listing}, body

    def _pages(self, real: str, found: Found, is_all: bool, unlock: bool) -> Iterator[Answer]:
        rows, page = Rows(real, with_maps=is_all), []
        listed = skipped = page_bytes = 0
        for name, entry in islice(found, 2 * self._max_files):
            if listed >= self._max_files or (size := len(os.fsencode(name))) > self._max_path:
                skipped += 1
                continue
            if unlock and stat.S_ISREG(entry.st_mode) and not entry.st_mode & stat.S_IRUSR:
                os.chmod(f"{real}/{name}", entry.st_mode | stat.S_IRUSR)
            page.append(rows.of(name, entry))
            listed, page_bytes = listed + 1, page_bytes + size
            if len(page) >= PAGE_ROWS or page_bytes >= PAGE_BYTES:
                yield {}, frames.dump({"rows": page})
                page, page_bytes = [], 0
        yield {"skipped": skipped}, frames.dump({"rows": page})

    def read(self, path: str, offset: int, size: int) -> Answer:
        # Without O_NONBLOCK, opening a named pipe would hang the supervisor.
        fd = os.open(self._resolve(path), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            info = os.fstat(fd)
            if stat.S_ISDIR(info.st_mode):
                raise _error(errno.EISDIR)
            if not stat.S_ISREG(info.st_mode):
                raise _error(errno.EINVAL, "Not a regular file")
            return {"inode": info.st_ino}, os.pread(fd, size, offset)
        finally:
            os.close(fd)

    def write(
        self,
        body: bytes,
        upload: int,
        offset: int,
        path: str | None = None,
        mode: int = 0o644,
        mtime: int | None = None,
    ) -> Answer:
        """Add a chunk to an upload. The last chunk comes with the path that the file takes."""
        partial = f"{self._root}/{PARTIAL}{upload}"
        # After a failed chunk the partial file is gone, so the chunks behind it fail too.
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK | (0 if offset else os.O_CREAT)
        try:
            with open(os.open(partial, flags, 0o600), "wb") as file:
                file.seek(offset)
                file.write(body)
            if path is not None:
                real = self._resolve(path)
                if os.path.isdir(real):
                    raise _error(errno.EISDIR)
                _make_folders(os.path.dirname(real))
                os.chmod(partial, mode)
                if mtime is not None:
                    os.utime(partial, ns=(mtime, mtime))
                os.replace(partial, real)
        except OSError:
            self.abort(upload)
            raise
        return {}, b""

    def abort(self, upload: int) -> Answer:
        partial = f"{self._root}/{PARTIAL}{upload}"
        if os.path.lexists(partial):
            os.unlink(partial)
        return {}, b""

    def mkdir(self, path: str) -> Answer:
        _make_folders(self._resolve(path))
        return {}, b""

    def remove(self, path: str) -> Answer:
        parent, _, name = path.rpartition("/")
        real = f"{self._resolve(parent)}/{name}"  # a link is removed, not followed
        if stat.S_ISDIR(os.lstat(real).st_mode):
            import shutil

            shutil.rmtree(real)
        else:
            os.unlink(real)
        return {}, b""


def _make_folders(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except FileExistsError:
        raise _error(errno.ENOTDIR) from None


def unlock_folder(folder: str, access: int = os.R_OK | os.X_OK) -> None:
    """A folder that a cell has shut looks empty, so its files would be neither saved nor kept."""
    if not os.access(folder, access):
        os.chmod(folder, 0o755)
