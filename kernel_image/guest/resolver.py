"""Makes `localhost` resolve. Docker gives a container that has no network an empty /etc/hosts.

With no name server configured either, the C library asks 127.0.0.1. Answering there serves every
program in the sandbox, which patching Python's socket module would not.
"""

from __future__ import annotations

import contextlib
import socket
import struct

from .reactor import Reactor

_A, _SERVER_FAILURE = 1, 2


def answer(query: bytes) -> bytes:
    end = query.index(b"\0", 12) + 5  # the name, its type and its class
    question = query[12:end]
    own_name = socket.gethostname().encode()
    is_local = question[:-5].lower() in (b"\x09localhost", bytes([len(own_name)]) + own_name)
    record = b""
    if is_local and int.from_bytes(question[-4:-2], "big") == _A:
        record = struct.pack("!HHHIH4B", 0xC00C, _A, 1, 0, 4, 127, 0, 0, 1)
    flags = 0x8580 if is_local else 0x8580 | _SERVER_FAILURE
    return query[:2] + struct.pack("!5H", flags, 1, bool(record), 0, 0) + question + record


def serve(reactor: Reactor) -> None:
    with contextlib.suppress(OSError), open("/etc/hosts", "rb") as hosts:
        if b"localhost" in hosts.read():
            return

    def respond() -> None:
        with contextlib.suppress(OSError, ValueError):
            query, asker = server.recvfrom(512)
            server.sendto(answer(query), asker)

    with contextlib.suppress(OSError):  # the port is privileged here; 127.0.0.1 still works
        server = socket.socket(type=socket.SOCK_DGRAM)
        server.setblocking(False)
        server.bind(("127.0.0.1", 53))
        reactor.watch(server.fileno(), respond)
