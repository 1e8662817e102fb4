"""Exceptions are for the caller's mistakes and a broken engine. A failing cell is a Result."""

from __future__ import annotations

import contextlib
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from typing import Literal

BusyLimit = Literal["pool", "memory", "tenant", "queue", "start"]


class KernelPoolError(Exception):
    """The base of every error that kernelpool defines."""


class PoolBusy(KernelPoolError):
    """No slot came free in time, no sandbox started in time, or the queue is full.

    Where a service has several tenants, the counts are the caller's own.

    Attributes:
        limit (str): What was in the way: `"tenant"` (the tenant's `max_sessions`), `"pool"` (the
            pool's), `"memory"` (`max_memory`), `"queue"` (`max_waiting`) or `"start"`
            (`start_timeout`).
        leased (int): Sessions that are awake.
        max_sessions (int): The most that there may be.
        waiting (int): Callers in the queue.
        last_failure (str | None): Why a sandbox last failed to start, if one did.
    """

    def __init__(
        self,
        message: str,
        leased: int = 0,
        max_sessions: int = 0,
        waiting: int = 0,
        last_failure: str | None = None,
        limit: BusyLimit = "pool",
    ) -> None:
        super().__init__(message)
        self.leased = leased
        self.max_sessions = max_sessions
        self.waiting = waiting
        self.last_failure = last_failure
        self.limit = limit


class Closed(KernelPoolError):
    """The session or the pool has ended.

    Attributes:
        reason (str): `"closed"`, `"idle"`, `"lifetime"`, `"pool_closed"` or `"forked"`. With a
            store, also `"expired"`, or `"superseded"` by a later session of the key.
    """

    def __init__(self, message: str, reason: str = "closed") -> None:
        super().__init__(message)
        self.reason = reason


class BackendError(KernelPoolError):
    """The engine, the store or the service is out of reach, or a sandbox cannot start.

    The message names the fix. While starts fail, callers get this error at once, and the pool
    keeps trying.
    """


class StoreError(BackendError):
    """The store could not be read or written. `why` is the cause alone, with no path."""

    why = ""


class KeyInUse(BackendError):
    """Another pool on the same store has the key's session awake."""


class LimitExceeded(KernelPoolError):
    """A request is over a limit, which the message names. Nothing was changed."""


class NoSuchJob(KernelPoolError, LookupError):
    """The session does not know that id."""


class ProfileNotAllowed(KernelPoolError, ValueError):
    """The tenant may not use that profile."""


class NoSuchContext(KernelPoolError, LookupError):
    """The session has no further kernel with that id."""


class SetupError(BackendError, ValueError):
    """The pool's `preload` or `setup` failed: a bad setting, which stops a sandbox starting."""


def install_command(extra: str) -> str:
    """The fix for a missing extra. A bare `pip` may belong to another environment."""
    python = sys.executable
    quoted = subprocess.list2cmdline([python]) if sys.platform == "win32" else shlex.quote(python)
    return f'{quoted} -m pip install "kernelpool[{extra}]"'


@contextlib.contextmanager
def needs_s3() -> Iterator[None]:
    """Around imports that need that extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"A store in S3 needs the 's3' extra. Add it with: {install_command('s3')}"
        raise BackendError(message) from error


def pool_closed() -> Closed:
    return Closed("The pool was closed.", "pool_closed")


def check_process(owner_pid: int) -> None:
    if os.getpid() != owner_pid:
        message = "A pool belongs to the process that opened it, and this is a fork."
        raise Closed(f"{message} Open a pool here.", "forked")
