"""The folder where sessions sleep. Every method blocks, and they are called one at a time.

A key's file is named by its hash, with a suffix that says where the session is:
`.asleep`; `.awake`, which is the state it woke with, kept in case the program is killed; or
`.gone`, an empty reminder that the store dropped it.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hashlib
import os
import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ..config import Settings
from ..limits import format_size, parse_size
from ..session.recovery import checkpoint
from ..session.recovery.checkpoint import SavedState
from ..tasks import Tasks, in_thread, settled

T = TypeVar("T")

_OURS = re.compile(r"[0-9a-f]{64}\.(asleep|awake|gone)")
_PARTIAL_SECONDS = 3600
_REMINDER_SECONDS = 7 * 24 * 3600

STALE = (
    "The program stopped without saving this session, so its variables and files are from the "
    "last time that it was saved; what later cells did is gone."
)


class TooLarge(OSError):
    pass


class Store:
    def __init__(self, settings: Settings) -> None:
        self.folder = Path(settings.store or "").expanduser().absolute()
        self._room = parse_size("store_size", settings.store_size)
        self._expiry = settings.store_expiry or float("inf")

    def open(self) -> None:
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            info = self.folder.stat()
        except OSError as error:
            raise ValueError(f"store: {self.folder} cannot be used: {error.strerror}.") from None
        if info.st_mode & 0o002 or not os.access(self.folder, os.R_OK | os.W_OK | os.X_OK):
            raise ValueError(
                f"store: {self.folder} must be writable by you, and not by everyone, who could "
                "put a state under any key. Give the store a folder of its own."
            )
        self.tidy()

    def _path(self, key: str, suffix: str) -> Path:
        return self.folder / f"{hashlib.sha256(key.encode()).hexdigest()}.{suffix}"

    def find(self, key: str) -> Path | None:
        for path in (self._path(key, "asleep"), self._path(key, "awake")):
            with contextlib.suppress(FileNotFoundError):
                if time.time() - path.stat().st_mtime <= self._expiry:
                    return path
                self._drop(path)
        return None

    def was_dropped(self, key: str) -> bool:
        """True once, for a key whose state expired or made room for others."""
        try:
            self._path(key, "gone").unlink()
        except FileNotFoundError:
            return False
        return True

    def load(self, key: str) -> SavedState | None:
        if not (path := self.find(key)):
            return None
        state = checkpoint.read(path)
        if path.suffix == ".awake":
            return replace(state, notice=f"{STALE} {state.notice}".strip())
        return state

    def mark_awake(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._path(key, "asleep").replace(self._path(key, "awake"))

    def save(self, key: str, state: SavedState) -> None:
        spans = [state.variables, *(span for _, span in state.files.values())]
        size = sum(span.size for span in spans if span)
        size += sum(cell["size"] for cell in state.history)
        if size > self._room:
            self._path(key, "gone").touch(0o600)  # in case the pool closes with it unsaved
            raise TooLarge(f"{format_size(size)} is more than store_size")
        path = self._path(key, "asleep")
        checkpoint.write(state, path)
        for suffix in ("awake", "gone"):
            self._path(key, suffix).unlink(missing_ok=True)
        self.tidy(spare=path)

    def delete(self, key: str) -> None:
        for suffix in ("awake", "asleep", "gone"):
            self._path(key, suffix).unlink(missing_ok=True)

    def tidy(self, spare: Path | None = None) -> None:
        """Drop what has expired, and then the oldest, until the rest fits. Only our own files."""
        now, states = time.time(), []
        with os.scandir(self.folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):  # another pool may share the folder
                    age, size = now - entry.stat().st_mtime, entry.stat().st_size
                    if entry.name.startswith(checkpoint.PARTIAL_PREFIX):
                        if age > _PARTIAL_SECONDS:
                            os.unlink(entry)
                    elif ours := _OURS.fullmatch(entry.name):
                        if ours[1] != "gone":
                            states.append((age, size, entry.path))
                        elif age > _REMINDER_SECONDS:
                            os.unlink(entry)
        total = sum(size for _, size, _ in states)
        for age, size, path in sorted(states, reverse=True):
            if (age > self._expiry or total > self._room) and path != str(spare):
                self._drop(Path(path))
                total -= size

    def _drop(self, path: Path) -> None:
        path.with_suffix(".gone").touch(0o600)
        path.unlink(missing_ok=True)


class StoreQueue:
    """Runs the store's methods on a thread, in order, so that a delete never overtakes a save."""

    def __init__(self, store: Store, tasks: Tasks) -> None:
        self.store = store
        self._tasks = tasks
        self._last: asyncio.Task[Any] | None = None

    def run(self, job: Callable[..., T], *arguments: object) -> asyncio.Task[T]:
        async def run(before: asyncio.Task[Any] | None) -> T:
            if before:
                await settled(before, None)
            return await in_thread(functools.partial(job, *arguments))

        self._last = task = self._tasks.spawn(run(self._last))
        return task


class Record:
    def __init__(self, queue: StoreQueue, key: str) -> None:
        self._run, self._store, self._key = queue.run, queue.store, key

    async def exists(self) -> bool:
        return bool(await asyncio.shield(self._run(self._store.find, self._key)))

    async def was_dropped(self) -> bool:
        return await asyncio.shield(self._run(self._store.was_dropped, self._key))

    async def load(self) -> SavedState | None:
        return await asyncio.shield(self._run(self._store.load, self._key))

    async def save(self, state: SavedState) -> None:
        await self._run(self._store.save, self._key, state)

    def mark_awake(self) -> object:
        return self._run(self._store.mark_awake, self._key)

    def delete(self) -> asyncio.Task[None]:
        return self._run(self._store.delete, self._key)
