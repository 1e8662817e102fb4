"""What the HTTP service and its client agree on, besides the routes."""

from __future__ import annotations

import json
import socket
from urllib.parse import quote, unquote_to_bytes

# A request that names its lease never reaches, or makes, a later session of the same key.
LEASE_HEADER = "Kernelpool-Lease"
SANDBOX_HEADER = "Kernelpool-Sandbox"
IDEMPOTENCY_HEADER = "Idempotency-Key"
LONGEST_WAIT = 30  # seconds, for a poll: proxies cut a request that is silent for long
EVENTS = "text/event-stream"
BYTES = "application/octet-stream"
HASH_PREFIX = "sha256:"  # of a token in the settings that is given as its hash
DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000


def to_json(content: object) -> bytes:
    # As ASCII: a file's name that is not UTF-8 holds lone surrogates, which only escapes can carry.
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


def to_segment(name: str) -> str:
    """A key or a path, as one step of a URL that no client will tidy away."""
    text = quote(name, safe="", errors="surrogateescape")
    return text if text.strip(".") else text.replace(".", "%2E")


def from_segment(text: str) -> str:
    return unquote_to_bytes(text.encode("latin-1")).decode(errors="surrogateescape")


def url_of(host: str, port: int, *, tls: bool = False) -> str:
    """Where this machine reaches a service that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    return f"{'https' if tls else 'http'}://{address}"


def socket_options() -> list[tuple[int, int, int]]:
    """For both ends. A peer that has vanished, or takes no data for two minutes, is dropped."""
    tcp = {
        "TCP_NODELAY": 1,  # or a body waits 40 ms behind its headers
        "TCP_KEEPIDLE": 30,
        "TCP_KEEPALIVE": 30,  # macOS's name for the same
        "TCP_KEEPINTVL": 10,
        "TCP_USER_TIMEOUT": 120_000,
    }
    known = [
        (socket.IPPROTO_TCP, getattr(socket, n), v) for n, v in tcp.items() if hasattr(socket, n)
    ]
    return [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), *known]
