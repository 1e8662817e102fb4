"""The owner's end of the process that forks a pool's shims."""

from __future__ import annotations

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from ..link import message_sockets
from . import shim
from .runtime import environment


class ForkServer:
    """It starts on first use, and again if it has died. No shim depends on it once forked."""

    def __init__(self) -> None:
        self._owner = os.getpid()
        self._socket: socket.socket | None = None
        self._processes: list[subprocess.Popen[bytes]] = []

    def fork(self, name: str, descriptors: Sequence[int]) -> None:
        """Never blocks. Raises OSError."""
        if self._socket is not None:
            # It has died, or has stopped reading.
            with suppress(ConnectionError, BlockingIOError):
                socket.send_fds(self._socket, [name.encode()], descriptors)
                return
        socket.send_fds(self._start(), [name.encode()], descriptors)

    def kill(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None
            self._processes[-1].kill()

    async def aclose(self) -> None:
        if os.getpid() == self._owner:
            self.kill()
            await exit_of(self._all_reaped)

    def _all_reaped(self) -> bool:
        self._processes = [process for process in self._processes if process.poll() is None]
        return not self._processes

    def _start(self) -> socket.socket:
        self.kill()
        self._all_reaped()
        with message_sockets() as (ours, theirs):
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", shim.__file__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=environment(),
                start_new_session=True,
            )
        self._processes.append(process)
        self._socket = ours
        return ours


async def exit_of(gone: Callable[[], bool]) -> None:
    """Give a process that is exiting, or has been killed, a second to be gone."""
    for _ in range(500):
        if gone():
            return
        await asyncio.sleep(0.002)
