"""A service on loopback, reached with `connect` and `connect_async`."""

import contextlib

from kernelpool import connect, connect_async
from support.server import Server

_servers = []


@contextlib.contextmanager
def open_pool(options):
    with Server(**options) as server, connect(server.url, token=server.token) as pool:
        _servers.append(server)
        try:
            yield pool
        finally:
            _servers.remove(server)


def open_async_pool(options):
    return connect_async(_servers[-1].url, token=_servers[-1].token)
