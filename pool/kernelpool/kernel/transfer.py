"""Files to and from one sandbox, in chunks, with a few in flight and a deadline over the whole."""

from __future__ import annotations

import asyncio
import errno
import os
import stat
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, NamedTuple, Protocol

from ..kernel_image.guest.frames import CHUNK, Frame, FrameError, dump
from ..limits import MAX_FILES, MIB, MORE_ROOM, max_files
from ..tasks import settled
from ..text import one_line
from .channel import Death
from .connection import Kernel
from .paths import is_relative_path, rows_of

_WINDOW_BYTES = 4 * CHUNK  # the most that an interrupt can find ahead of it
_WINDOW_CALLS = 64
# Each step earns the transfer more time, at rates that any working link beats.
_SECONDS_PER_CALL = 0.003
_SECONDS_PER_BYTE = 1 / (2 * MIB)
_SECONDS_PER_ROW = 0.001
_SECONDS_PER_SCANNED_FILE = 0.0002
_MAX_LISTING_BYTES = 64 * MIB


class SandboxEnded(ConnectionError):
    """The sandbox went before the transfer was done."""


class Entry(NamedTuple):
    path: str
    mode: int
    size: int
    mtime: int | None = None
    stamp: int = 0  # differs after any change to the file; the guest's `Rows` has the exceptions

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)


_Entries = list[Entry]  # `list` means the method inside a class
Sink = Callable[[Entry, int, bytes], Awaitable[object]]
Upload = tuple[Entry, AsyncIterator[bytes] | None]  # a folder has no chunks


class FileTransfer(Protocol):
    """The operations on a workspace, by paths that are relative to it."""

    async def list(self, path: str, deep: bool) -> tuple[list[Entry], int]:
        """What is under a folder, or a file's own entry as "", and how many were left out."""

    async def fetch(self, files: Iterable[Entry], sink: Sink) -> None:
        """Give `sink` each file's chunks in order, with their offsets; an empty file has one."""

    async def store(self, entries: Iterable[Upload]) -> None:
        """Write folders, and files from chunks of at most CHUNK. Each file appears whole."""

    async def remove(self, path: str) -> None: ...


class RangedTransfer(FileTransfer, Protocol):
    """One in this process: with a sandbox, or with the store."""

    async def fetch(self, files: Iterable[Entry], sink: Sink, start: int = 0) -> None:
        """Of each file, the bytes from `start` up to the size in its entry."""


class _Step(NamedTuple):
    op: str
    arguments: dict[str, Any]
    name: str  # for an error's message
    body: bytes = b""
    then: Callable[[Frame], Awaitable[object] | None] | None = None


class Transfer:
    def __init__(self, kernel: Kernel, control_timeout: float, fatal: bool = True) -> None:
        """`fatal` is whether a sandbox that misses the deadline is destroyed for it."""
        self._fatal = fatal
        self.kernel = kernel
        self.changed: list[str] = []  # the paths that it has begun to write or remove
        self.on_bytes: Callable[[int], None] | None = None  # after each chunk, either way
        # One answer may follow a scan of every file, or their removal.
        control_timeout += (max_files(kernel.limits) - MAX_FILES) * _SECONDS_PER_SCANNED_FILE
        self._control_timeout = control_timeout
        self._window: deque[tuple[_Step, int, asyncio.Future[Frame | None]]] = deque()
        # Only waiting uses it up: the time that the host's own disk takes is not the sandbox's.
        self._seconds_left = control_timeout

    async def list(self, path: str, deep: bool, unlock: bool = False) -> tuple[_Entries, int]:
        entries: _Entries = []
        most, size = max_files(self.kernel.limits), 0
        step = _Step("list", {"path": path, "deep": deep, "unlock": unlock}, path)
        while True:
            page = await self._ask(step)
            found = self._entries(page, min(most - len(entries), MAX_FILES), own=not entries)
            entries, size = entries + found, size + len(page.body)
            if type(more := page.meta.get("more")) is not int:
                skipped = page.meta.get("skipped")
                return entries, skipped if type(skipped) is int and 0 < skipped < 2**32 else 0
            if not (found and found[0].path):
                raise self._fault("a listing that does not end")
            if size > _MAX_LISTING_BYTES:
                return entries, 1
            self._seconds_left += len(found) * _SECONDS_PER_ROW
            step = _Step("more", {"listing": more}, path)

    async def changes(self, since: int, mark: int, also: Iterable[str]) -> _Entries | None:
        """What has changed `since` the call that gave that `mark`, and `also` these paths.

        What is gone has the mode 0. None means that only a whole listing can tell.
        """
        paths = dump({"paths": list(also)})
        answer = await self._ask(_Step("changes", {"since": since, "mark": mark}, "", paths))
        return self._entries(answer, MAX_FILES, own=False) if answer.meta.get("known") else None

    async def _ask(self, step: _Step) -> Frame:
        answers: list[Frame] = []
        await self._run([step._replace(then=answers.append)])
        return answers[0]

    def _entries(self, answer: Frame, most: int, own: bool) -> _Entries:
        try:
            rows = rows_of(answer.body, (str, int, int, int, int), max(most, 1))
            entries = [Entry(name, mode & 0o177777, *rest) for name, mode, *rest in rows]
            is_own = own and len(entries) == 1 and entries[0].path == ""
            if len(entries) > most:
                raise FrameError("a table with too many rows")
            if not is_own and not all(is_relative_path(entry.path) for entry in entries):
                raise FrameError("a path that leaves the workspace")
        except FrameError as error:
            raise self._fault(str(error)) from None
        return entries

    async def fetch(self, files: Iterable[Entry], sink: Sink, start: int = 0) -> None:
        inode = None

        def step(file: Entry, offset: int) -> _Step:
            size = min(CHUNK, file.size - offset)

            def deliver(answer: Frame) -> Awaitable[object]:
                nonlocal inode
                if len(answer.body) > size:
                    raise self._fault("more of a file than was asked for")
                if len(answer.body) < size:
                    raise OSError(errno.EAGAIN, "The file shrank while it was read", file.path)
                if offset > start and inode != answer.meta.get("inode"):
                    raise OSError(errno.EAGAIN, "The file was replaced as it was read", file.path)
                inode = answer.meta.get("inode")
                return sink(file, offset, answer.body)

            arguments = {"path": file.path, "offset": offset, "size": size}
            return _Step("read", arguments, file.path, then=deliver)

        await self._run(step(f, at) for f in files for at in range(start, f.size or 1, CHUNK))

    async def store(self, entries: Iterable[Upload]) -> None:
        unfinished: set[int] = set()
        try:
            for entry, chunks in entries:
                self.changed.append(entry.path)
                if entry.is_dir or not chunks:
                    await self._send(_Step("mkdir", {"path": entry.path}, entry.path))
                else:
                    await self._write(entry, chunks, unfinished)
            await self._run(())
        finally:
            self._window.clear()
            for upload in unfinished:
                self.kernel.call("abort", upload=upload)

    async def _write(
        self, entry: Entry, chunks: AsyncIterator[bytes], unfinished: set[int]
    ) -> None:
        upload, offset, chunk = self.kernel.next_id(), 0, await anext(chunks, b"")
        unfinished.add(upload)
        async for following in chunks:
            await self._send(
                _Step("write", {"upload": upload, "offset": offset}, entry.path, chunk)
            )
            offset, chunk = offset + len(chunk), following
        last = {"path": entry.path, "mode": entry.mode & 0o777, "mtime": entry.mtime}
        last |= {"upload": upload, "offset": offset}
        await self._send(
            _Step("write", last, entry.path, chunk, lambda _: unfinished.remove(upload))
        )

    async def remove(self, path: str) -> None:
        self.changed.append(path)
        await self._run([_Step("remove", {"path": path}, path)])

    async def _run(self, steps: Iterable[_Step]) -> None:
        try:
            for step in steps:
                await self._send(step)
            while self._window:
                await self._collect()
        finally:
            self._window.clear()

    async def _send(self, step: _Step) -> None:
        size = step.arguments.get("size", len(step.body))
        self._window.append((step, size, self.kernel.call(step.op, step.body, **step.arguments)))
        window = self._window
        while len(window) >= _WINDOW_CALLS or sum(size for _, size, _ in window) >= _WINDOW_BYTES:
            await self._collect()

    async def _collect(self) -> None:
        step, size, answer = self._window.popleft()
        self._seconds_left += _SECONDS_PER_CALL + size * _SECONDS_PER_BYTE
        started = time.monotonic()
        answered = await settled(answer, min(self._seconds_left, self._control_timeout))
        self._seconds_left -= time.monotonic() - started
        if not answered:
            if self._fatal:
                self.kernel.condemn(Death("unresponsive"))
            message = "The sandbox stopped answering, and was replaced"
            raise TimeoutError(errno.ETIMEDOUT, message, step.name)
        frame = answer.result()
        code = frame.meta.get("errno") if frame else None
        if not frame or code == 116:  # ESTALE on Linux, whatever the host is
            raise SandboxEnded(errno.ECONNRESET, "The sandbox ended during the call", step.name)
        if code is not None:
            raise os_error(code, str(frame.meta.get("message")), step.name or ".")
        if self.on_bytes and size:
            self.on_bytes(size)
        if step.then and (pending := step.then(frame)):
            await pending

    def _fault(self, what: str) -> OSError:
        self.kernel.condemn(Death("protocol", detail=f"it sent {what}"))
        return OSError(errno.EPROTO, f"The sandbox sent {what}, and was replaced")


# Numbers above 34 differ between Linux and other hosts.
_LINUX_ERRORS = {36: errno.ENAMETOOLONG, 39: errno.ENOTEMPTY, 40: errno.ELOOP}


def os_error(code: object, message: str, path: str) -> OSError:
    if type(code) is not int or not 0 < code <= 40:
        code = errno.EIO
    code = _LINUX_ERRORS.get(code, code)
    if code in (errno.ENOSPC, errno.EFBIG):  # the second is how a watched disk refuses a write
        code = errno.ENOSPC
        message = f"{os.strerror(code)} in /workspace. Remove files, or raise {MORE_ROOM}"
    return OSError(code, one_line(message), path)
