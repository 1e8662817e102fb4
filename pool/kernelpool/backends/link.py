"""A connection on the event loop that only this process holds.

asyncio's transports are not used: they discard unread input when a write fails, which loses the
last output of a dying sandbox, and they keep 256 KiB for every idle TLS connection.
"""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .threads import in_daemon_thread

# Under glibc's mmap threshold, above which every read would cost three more system calls.
_READ_SIZE = 96 * 1024
_READS_PER_TURN = 16
_NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class _PipeEnd:
    """As much of a socket as a Link needs."""

    def __init__(self, number: int) -> None:
        self._number = number

    def fileno(self) -> int:
        return self._number

    def recv(self, size: int) -> bytes:
        return os.read(self._number, size)

    def send(self, data: memoryview) -> int:
        return os.write(self._number, data)

    def close(self) -> None:
        number, self._number = self._number, -1
        if number >= 0:
            os.close(number)

    __del__ = close


_sockets: weakref.WeakSet[socket.socket | _PipeEnd] = weakref.WeakSet()
# Held across a fork, so that no child gets a socket that is made but not yet listed.
_sockets_lock = threading.RLock()


def _drop_sockets_in_child() -> None:
    # A sandbox ends when its stream does, so a child's copy would keep it alive past its owner.
    # The numbers stay taken, since objects in the child still hold them and may close them.
    _sockets_lock.release()
    if numbers := [sock.fileno() for sock in _sockets if sock.fileno() >= 0]:
        null = os.open(os.devnull, os.O_RDWR)
        for number in numbers:
            os.dup2(null, number, inheritable=False)
        os.close(null)
    _sockets.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_sockets_lock.acquire,
        after_in_parent=_sockets_lock.release,
        after_in_child=_drop_sockets_in_child,
    )


def open_unshared(path: str, flags: int) -> _PipeEnd:
    """A descriptor that a forked child drops, as it does the streams."""
    with _sockets_lock:
        _sockets.add(opened := _PipeEnd(os.open(path, flags)))
    return opened


@contextmanager
def message_sockets() -> Iterator[tuple[socket.socket, socket.socket]]:
    """Our end, which never blocks, and a child process's, which is closed here afterwards."""
    with _sockets_lock:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        _sockets.update((ours, theirs))
    ours.setblocking(False)
    with theirs:
        try:
            yield ours, theirs
        except BaseException:
            ours.close()
            raise


class Link:
    """A full-duplex byte stream. Input stays in the kernel until it is asked for."""

    def __init__(self, source: socket.socket | _PipeEnd, sink: socket.socket | _PipeEnd) -> None:
        self._loop = asyncio.get_running_loop()
        self._source, self._sink = source, sink
        self._number, self._sink_number = source.fileno(), sink.fileno()
        self._unsent: deque[memoryview] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._watching = False
        self._reads = 0
        self._writable = True
        self._closed = False

    @classmethod
    @contextmanager
    def pipes(cls) -> Iterator[tuple[Link, int, int]]:
        """A link, and a child process's stdin and stdout, which are closed here afterwards.

        Not a pair of sockets: on one of those, gVisor can see an end of input that never came.
        """
        with _sockets_lock:
            stdin, sink = map(_PipeEnd, os.pipe())
            source, stdout = map(_PipeEnd, os.pipe())
            _sockets.update((stdin, sink, source, stdout))
        for end in (source, sink):
            os.set_blocking(end.fileno(), False)
        link = cls(source, sink)
        try:
            yield link, stdin.fileno(), stdout.fileno()
        except BaseException:
            link.close()
            raise
        finally:
            with _sockets_lock:
                stdin.close()
                stdout.close()

    @staticmethod
    async def to_path(path: str) -> Link:
        return await _SocketLink(socket.AF_UNIX).connect(path)

    @staticmethod
    async def to_host(host: str, port: int, tls: ssl.SSLContext | None) -> Link:
        def resolve(flags: int = 0) -> list[Any]:
            return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=flags)

        try:
            *others, last = resolve(socket.AI_NUMERICHOST)
        except socket.gaierror:
            *others, last = await in_daemon_thread(resolve)
        for family, *_, address in others:
            with suppress(OSError):
                return await _SocketLink(family).connect(address, tls, host)
        return await _SocketLink(last[0]).connect(last[-1], tls, host)

    async def read(self) -> bytes:
        """The next bytes, or b"" at the end. Raises OSError if the connection broke."""
        self._reads += 1
        if self._reads % _READS_PER_TURN == 0:
            # A peer that always has more to say must not keep the loop from its timers.
            await asyncio.sleep(0)
        while not self._closed:
            try:
                return self._source.recv(_READ_SIZE)
            except _NOT_READY:
                await self._readable()
                self._reads = 0
        return b""

    async def _readable(self) -> None:
        if not self._watching:
            self._loop.add_reader(self._number, self._on_readable)
            self._watching = True
        self._waiter = self._loop.create_future()
        try:
            await self._waiter
        finally:
            self._waiter = None

    def _on_readable(self) -> None:
        # The watch stays on from one read to the next, which saves two system calls a message.
        if self._waiter is None:
            self._loop.remove_reader(self._number)
            self._watching = False
        elif not self._waiter.done():
            self._waiter.set_result(None)

    def write(self, data: bytes) -> None:
        """Send what fits now, and the rest later. If the peer is gone, `read` will tell."""
        if data and self._writable:
            self._unsent.append(memoryview(bytes(data)))
            if len(self._unsent) == 1 and not self._flush():
                self._loop.add_writer(self._sink_number, self._on_writable)

    def _on_writable(self) -> None:
        if self._flush():
            self._loop.remove_writer(self._sink_number)

    def _flush(self) -> bool:
        unsent = self._unsent
        try:
            while unsent:
                sent = self._sink.send(unsent[0])
                if sent < len(unsent[0]):
                    unsent[0] = unsent[0][sent:]
                else:
                    unsent.popleft()
        except _NOT_READY:
            return False
        except OSError:
            self._writable = False
            unsent.clear()
        return True

    def close(self) -> None:
        """Drop the connection and what is unsent. A waiting `read` returns b""."""
        if self._closed:
            return
        self._closed, self._writable = True, False
        self._unsent.clear()
        if not self._loop.is_closed():
            self._loop.remove_reader(self._number)
            self._loop.remove_writer(self._sink_number)
            if self._waiter is not None and not self._waiter.done():
                self._waiter.set_result(None)
        with _sockets_lock:
            self._source.close()
            self._sink.close()


class _SocketLink(Link):
    def __init__(self, family: int) -> None:
        with _sockets_lock:
            self._socket = socket.socket(family, socket.SOCK_STREAM)
            _sockets.add(self._socket)
        self._socket.setblocking(False)
        super().__init__(self._socket, self._socket)

    async def connect(
        self, address: Any, tls: ssl.SSLContext | None = None, host: str | None = None
    ) -> Link:
        try:
            await self._loop.sock_connect(self._socket, address)
            if host is not None:
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            if tls is not None:
                with _sockets_lock:
                    self._socket = secure = tls.wrap_socket(
                        self._socket, server_hostname=host, do_handshake_on_connect=False
                    )
                    _sockets.add(secure)
                self._source = self._sink = secure
                await self._handshake(secure)
        except BaseException:
            self.close()
            raise
        return self

    async def _handshake(self, secure: ssl.SSLSocket) -> None:
        while True:
            try:
                return secure.do_handshake()
            except ssl.SSLWantReadError:
                await self._readable()
            except ssl.SSLWantWriteError:
                await asyncio.sleep(0.01)
