"""What it costs when a request arrives at a replica that does not have its session."""

from __future__ import annotations

import contextlib
import secrets
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import kernelpool

from . import contenders
from .cells import small
from .contenders import checked
from .timing import Row, interleaved, median, p99


@contextlib.contextmanager
def _bucket() -> Iterator[dict[str, str]]:
    """The environment of a pool whose store is a MinIO on loopback."""
    user, password = secrets.token_hex(8), secrets.token_hex(8)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bench").mkdir()
        with contenders.server(
            lambda port: ["minio", "server", f"--address=127.0.0.1:{port}", folder],
            "/minio/health/cluster",
            MINIO_ROOT_USER=user,
            MINIO_ROOT_PASSWORD=password,
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
        ) as port:
            yield {
                "KERNELPOOL_STORE": "s3://bench/store",
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
                "AWS_ACCESS_KEY_ID": user,
                "AWS_SECRET_ACCESS_KEY": password,
            }


def _send(session: kernelpool.Session, data: bytes, _: str) -> None:
    session.files.write("data", data)


def forwarding(scale: float) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        env = stack.enter_context(_bucket())
        start = partial(contenders.service, "--advertise-url=http://127.0.0.1:{port}", **env)
        pools = [stack.enter_context(start()) for _ in range(2)]
        time.sleep(2)  # for each to see the other's heartbeat
        sessions = {pool: pool.lease("bench") for pool in pools}
        ways = {"direct" if pool.stats().leased else "forwarded": sessions[pool] for pool in pools}
        runners = {name: checked(session) for name, session in ways.items()}
        cells = interleaved(runners, small, max(int(2100 * scale), 20))
        data = secrets.token_bytes(100_000_000)
        senders = {name: partial(_send, session, data) for name, session in ways.items()}
        uploads = interleaved(senders, str, max(int(5 * scale), 1))
    for measure, times, figure, target in (
        ("small cell, median", cells, median, 2),
        ("small cell, p99", cells, p99, None),
        ("100 MB upload", uploads, median, None),
    ):
        forwarded, direct = figure(times["forwarded"]), figure(times["direct"])
        yield Row(f"forwarded {measure}", forwarded, "ms", "direct", direct, at_most=target)
