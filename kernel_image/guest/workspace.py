"""The file operations that the host asks of the supervisor. Each is one bounded step."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator
from itertools import islice

from . import frames

#: A file is uploaded under this prefix and then renamed, so no cell sees half of it.
PARTIAL = ".kernelpool-partial-"

_TICK_NS = 20_000_000

Answer = tuple[dict[str, int], bytes]


def walk(
    top: str, max_path: int, on_folder: Callable[[str], object] | None = None, deep: bool = True
) -> Iterator[tuple[str, os.stat_result]]:
    """Everything under `top`, by relative path. It follows no link and enters no other mount."""
    device = os.stat(top).st_dev
    pending = [""]
    while pending:
        prefix = pending.pop()
        if on_folder:
            on_folder(f"{top}/{prefix}")
        try:
            with os.scandir(f"{top}/{prefix}") as listing:
                entries = list(islice(listing, 1_000_000))
        except OSError:
            continue
        for entry in entries:
            if entry.name.startswith(PARTIAL):
                continue
            try:
                info = entry.stat(follow_symlinks=False)
            except OSError:
                continue
            path = prefix + entry.name
            if stat.S_ISDIR(info.st_mode):
                if info.st_dev != device:
                    continue
                if deep and len(path) < max_path:
                    pending.append(path + "/")
            yield path, info


def _error(code: int, message: str | None = None) -> OSError:
    return OSError(code, message or os.strerror(code))


class Workspace:
    def __init__(self, root: str, max_files: int, max_path: int) -> None:
        self._root = root
        self._max_files = max_files
        self._max_path = max_path

    def _resolve(self, path: str) -> str:
        real = os.path.realpath(f"{self._root}/{path}")
        if real != self._root and not real.startswith(self._root + "/"):
            raise _error(errno.EACCES, f"It is a link that leaves {self._root}")
        return real

    def list(self, path: str, deep: bool, unlock: bool = False) -> Answer:
        """Rows of [path, mode, size, mtime, stamp]: a folder's contents, or a file's own row."""
        real = self._resolve(path)
        if unlock:
            _unlock(real)
        info = os.stat(real)
        if stat.S_ISDIR(info.st_mode):
            found = walk(real, self._max_path, _unlock if unlock else None, deep)
        else:
            found = iter([("", info)])
        rows: list[list[str | int]] = []
        skipped, settled = 0, time.time_ns() - _TICK_NS
        for name, entry in islice(found, 2 * self._max_files):
            if len(rows) < self._max_files and len(os.fsencode(name)) <= self._max_path:
                if unlock and stat.S_ISREG(entry.st_mode) and not entry.st_mode & stat.S_IRUSR:
                    os.chmod(f"{real}/{name}", entry.st_mode | stat.S_IRUSR)
                mtime = min(max(entry.st_mtime_ns, 0), 2**63 - 1)
                # No program can set ctime, but two writes within a tick of the clock share one.
                stamp = entry.st_ctime_ns if 0 < entry.st_ctime_ns < settled else 0
                rows.append([name, entry.st_mode, entry.st_size, mtime, stamp])
            else:
                skipped += 1
        return {"skipped": skipped}, frames.dump({"rows": rows})

    def read(self, path: str, offset: int, size: int) -> Answer:
        # Without O_NONBLOCK, opening a named pipe would hang the supervisor.
        fd = os.open(self._resolve(path), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        try:
            info = os.fstat(fd)
            if stat.S_ISDIR(info.st_mode):
                raise _error(errno.EISDIR)
            if not stat.S_ISREG(info.st_mode):
                raise _error(errno.EINVAL, "Not a regular file")
            return {"size": info.st_size}, os.pread(fd, size, offset)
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


def _unlock(folder: str) -> None:
    """A dead kernel's chmod must not keep its files from being carried over."""
    if not os.access(folder, os.R_OK | os.X_OK):
        os.chmod(folder, 0o755)
