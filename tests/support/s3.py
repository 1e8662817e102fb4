"""A real MinIO of a test's own. Its keys are static, so no client looks for a cloud's."""

import contextlib
import os
import secrets
import socket
import subprocess
from pathlib import Path

import httpx

from .needs import need_program
from .waiting import eventually

BUCKET = "tests"
_USER, _PASSWORD = "user-of-the-tests", "password-of-the-tests"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def environ(address):
    """What leads a pool to the server at this host and port."""
    return {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*address),
        "AWS_ACCESS_KEY_ID": _USER,
        "AWS_SECRET_ACCESS_KEY": _PASSWORD,
        "AWS_REGION": "us-east-1",
    }


def use(monkeypatch, address):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environ(address).items():
        monkeypatch.setenv(name, value)


def new_store():
    return f"s3://{BUCKET}/{secrets.token_hex(4)}"


class Minio:
    def __init__(self, folder, host="127.0.0.1"):
        self._folder, self.address = Path(folder), (host, free_port())

    def __enter__(self):
        (self._folder / BUCKET).mkdir(exist_ok=True)
        address = "{}:{}".format(*self.address)
        self.process = subprocess.Popen(
            [need_program("minio"), "server", "--quiet", "--address", address, self._folder],
            env={
                "HOME": str(self._folder / ".minio.sys"),
                "MINIO_ROOT_USER": _USER,
                "MINIO_ROOT_PASSWORD": _PASSWORD,
                "MINIO_UPDATE": "off",
                "MINIO_BROWSER": "off",
            },
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

        def is_ready():
            assert self.process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                url = f"http://{address}/minio/health/cluster"
                return httpx.get(url, trust_env=False, verify=False).is_success

        eventually(is_ready)
        return self

    def __exit__(self, *exc_info):
        self.process.kill()
        self.process.wait()

    def objects(self, store):
        """A client of the objects below that prefix."""
        from obstore.store import S3Store

        config = {name.lower(): value for name, value in environ(self.address).items()}
        return S3Store.from_url(store, config=config, client_options={"allow_http": True})
