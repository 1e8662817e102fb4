"""Stands between a client and its server. Stopped, it is a server that has died."""

import contextlib
import os
import socket
import socketserver
import threading


class Proxy:
    """An address is a Unix socket's path, or a host and a port. `flowing` lets bytes through."""

    def __init__(self, target, address=("127.0.0.1", 0)):
        self.address, self.flowing = address, threading.Event()
        self._target, self._open, self._server = target, set(), None
        self._is_unix = isinstance(address, str)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.stop()

    def start(self):
        self.flowing.set()
        if not self._server:
            kinds = socketserver.ThreadingTCPServer, socketserver.ThreadingUnixStreamServer
            self._server = server = kinds[self._is_unix](self.address, self._relay, False)
            server.daemon_threads = server.allow_reuse_address = True
            server.request_queue_size = 128
            server.server_bind()
            server.server_activate()
            self.address = server.server_address
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        if server := self._server:
            self._server = None
            server.shutdown()
            server.server_close()
            if self._is_unix:
                os.unlink(self.address)
            for end in list(self._open):
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)
            self.flowing.set()

    def _relay(self, client, *_):
        def pump(source, sink):
            with contextlib.suppress(OSError):
                while data := source.recv(2**18):
                    self.flowing.wait()
                    sink.sendall(data)
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_WR)

        with socket.socket(client.family) as server:
            for end in () if self._is_unix else (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if server.connect_ex(self._target):
                return
            self._open |= {client, server}
            threading.Thread(target=pump, args=(client, server), daemon=True).start()
            pump(server, client)
            self._open -= {client, server}
