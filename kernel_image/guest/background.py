"""Reads a shell's output without waiting for the jobs that it has put in the background."""

from __future__ import annotations

import contextlib
import os
import select
import subprocess
import threading
from collections.abc import Iterator

from .system import write_all

_POLL_MILLISECONDS = 50
_PIPE_BYTES = 2**20  # the most that a pipe can be made to hold


def output_until_exit(shell: subprocess.Popen[bytes]) -> Iterator[bytes]:
    """What its jobs print later goes to the kernel's stdout, as any other child's output does."""
    assert shell.stdout
    pipe, exited, poller = shell.stdout.fileno(), False, select.poll()
    poller.register(pipe, select.POLLIN)
    while not exited:
        exited = shell.poll() is not None
        if poller.poll(0 if exited else _POLL_MILLISECONDS):
            if not (data := os.read(pipe, _PIPE_BYTES)):
                return
            yield data
    if poller.poll(0) != [(pipe, select.POLLHUP)]:  # closing it would kill a job that prints
        threading.Thread(target=_forward, args=(os.dup(pipe),), daemon=True).start()


def _forward(pipe: int) -> None:
    with contextlib.suppress(OSError), open(pipe, "rb", buffering=0) as source:
        while data := source.read(65536):
            write_all(1, data)
