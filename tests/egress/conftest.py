"""Servers on loopback, made-up names for them, and a guard that lets the host reach no other."""

import contextlib
import hashlib
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        url = urlsplit(self.path)
        if url.path == "/redirect":
            self.reply(b"", 302, Location=url.query)
        elif url.path == "/hang":
            self.server.released.wait(120)
            self.reply(b"released")
        elif url.path == "/rude":
            self.close_connection = True
        elif url.path in self.server.pages:
            self.reply(self.server.pages[url.path])
        else:
            self.reply(b"", 404)

    def do_POST(self):
        self.server.seen.append((self.path, self.headers))
        if "Transfer-Encoding" in self.headers:
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        else:
            body = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(hashlib.sha256(body).hexdigest().encode())

    def reply(self, body, status=200, **headers):
        self.send_response(status)
        headers |= {"Content-Length": len(body), "Content-Type": "text/html"}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Site(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, address):
        super().__init__(address, Handler)
        self.port = self.server_address[1]
        self.pages = {"/": b"hello"}
        self.seen = []
        self.released = threading.Event()

    def server_bind(self):
        self.socket.bind(self.server_address)  # the base class would look its own name up
        self.server_address = self.socket.getsockname()

    def handle_error(self, *_):
        pass  # many tests hang up on purpose


class Network:
    def __init__(self, stack):
        self.names = {}  # each to its addresses, or to a coroutine function that gives them
        self.lookups = []
        self.own = set()
        self._stack = stack

    def serve(self, address="127.0.0.1", port=0, tls=None):
        site = self._stack.enter_context(Site((address, port)))
        if tls:
            site.socket = tls.wrap_socket(site.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=site.serve_forever, args=(0.02,), daemon=True).start()
        self._stack.callback(site.shutdown)
        self._stack.callback(site.released.set)
        self.own.add(site.server_address)
        return site

    async def resolve(self, host, port):
        self.lookups.append(host)
        if host not in self.names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return await self.names[host]() if callable(self.names[host]) else self.names[host]


@pytest.fixture(scope="module", autouse=True)
def network():
    """However wrong the proxy may be, it can look nothing up and reach only these servers."""
    strays, connect = [], socket.socket.connect

    def stray(target, *_, **__):
        strays.append(target)
        raise PermissionError(f"{target} is not one of the tests' servers")

    def guarded_connect(self, address):
        if self.family != socket.AF_UNIX and address not in network.own:
            stray(address)
        connect(self, address)

    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        network = Network(stack)
        patch.setattr("kernelpool.kernel.proxy.resolve", network.resolve)
        patch.setattr(socket, "getaddrinfo", stray)
        patch.setattr(socket.socket, "connect", guarded_connect)
        yield network
    assert strays == []


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """For secure.test: its text, and a server's context."""
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        "-subj /CN=secure.test -addext subjectAltName=DNS:secure.test -keyout key -out cert"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert", folder / "key")
    return (folder / "cert").read_text(), context
