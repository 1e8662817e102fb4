"""Finding the daemon, and saying why it cannot be reached."""

from __future__ import annotations

import asyncio
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from kernelpool.backends import create_backend
from kernelpool.backends.docker import connect
from kernelpool.backends.docker.api import Api
from kernelpool.backends.docker.endpoint import find_endpoint
from kernelpool.errors import BackendError
from support.daemons import Daemon, make_certificates

from .probe import Opener


@pytest.fixture(autouse=True)
def blank_settings(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    for name in [name for name in os.environ if name.startswith("DOCKER_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "config"))


def docker(*arguments: str) -> str:
    done = subprocess.run(["docker", *arguments], check=True, capture_output=True, text=True)
    return done.stdout.strip()


async def assert_refused(open_backend: Opener, message: str) -> None:
    """Both ways in give the same one line."""
    with pytest.raises(BackendError, match=message) as blocking:
        await asyncio.to_thread(connect)
    with pytest.raises(BackendError, match=message) as opening:
        await open_backend()
    assert "\n" not in f"{blocking.value}{opening.value}"


def test_choice_of_daemon_is_that_of_the_docker_command(monkeypatch: pytest.MonkeyPatch) -> None:
    def chosen() -> str:
        theirs = docker("context", "inspect", "--format", "{{.Endpoints.docker.Host}}")
        assert find_endpoint().url == theirs
        return theirs

    assert chosen() == "unix:///var/run/docker.sock"
    for name in ("current", "named"):
        docker("context", "create", name, "--docker", f"host=unix:///nowhere/{name}")
    docker("context", "use", "current")
    assert chosen() == "unix:///nowhere/current"
    monkeypatch.setenv("DOCKER_CONTEXT", "named")
    assert chosen() == "unix:///nowhere/named"
    for url in ("unix:///nowhere/host", "tcp://127.0.0.1", "tcp://[::1]:9", "localhost:9"):
        monkeypatch.setenv("DOCKER_HOST", url)
        assert "named" not in chosen()


async def test_tls_from_a_context_and_a_server_that_is_not_trusted(
    open_backend: Opener, image: str, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> None:
    with Daemon(tls=True) as daemon:
        daemon.load(image)
        files = ",".join(f"{n}={daemon.folder}/client/{n}.pem" for n in ("ca", "cert", "key"))
        host = daemon.environ["DOCKER_HOST"]
        docker("context", "create", "secure", "--docker", f"host={host},{files}")
        monkeypatch.setenv("DOCKER_CONTEXT", "secure")
        monkeypatch.setenv("HTTPS_PROXY", "http://[")  # must not even be parsed
        with connect() as client:
            assert client.info()["ID"] == daemon.client.info()["ID"]
        assert (await open_backend()).engine.remote
        with pytest.raises(BackendError, match="mounts cannot be used with the remote engine"):
            await open_backend(mounts={str(tmp_path): "/data"})

        daemon.use(monkeypatch)
        make_certificates(tmp_path)
        monkeypatch.setenv("DOCKER_CERT_PATH", str(tmp_path / "client"))
        await assert_refused(open_backend, "TLS with Docker .* verify failed")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("DOCKER_HOST", "unix://{}/absent.sock", "Docker is not running at .*absent.sock"),
        ("DOCKER_HOST", "ssh://me@build.invalid", "ssh:// .* does not support"),
        ("DOCKER_HOST", "tcp://127.0.0.1:port", "cannot be used"),
        ("DOCKER_HOST", "npipe:////./pipe/docker_engine", "cannot be used"),
        ("DOCKER_CONTEXT", "lost", "context 'lost' does not exist"),
    ],
)
async def test_bad_setting_is_named(
    open_backend: Opener,
    monkeypatch: pytest.MonkeyPatch,
    tmp_path: Path,
    name: str,
    value: str,
    message: str,
) -> None:
    monkeypatch.setenv(name, value.format(tmp_path))
    await assert_refused(open_backend, message)


@pytest.mark.parametrize("answer", [b"", b"hello\r\n", b"HTTP/1.1 200 OK\r\n\r\n<html>"])
async def test_server_that_is_not_docker_is_named(
    open_backend: Opener, monkeypatch: pytest.MonkeyPatch, answer: bytes
) -> None:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        await assert_refused(open_backend, "Cannot talk to Docker at tcp://127.0.0.1")


@pytest.mark.parametrize("status", [b"101 UPGRADED", b"200 OK"])
async def test_output_that_arrives_with_the_head_of_an_attach_is_kept(
    monkeypatch: pytest.MonkeyPatch, status: bytes
) -> None:
    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 %s\r\nUpgrade: tcp\r\n\r\n\x01early\r\n" % status)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}")
        attached = await Api(find_endpoint()).stream("POST", "/attach", {}, upgrade=True)
        attached.link.close()
    assert attached.unread == b"\x01early\r\n"


def test_socket_without_permission_names_the_group(tmp_path: Path) -> None:
    script = """if True:
        import asyncio, os, docker
        from kernelpool.backends.docker import DockerBackend, connect
        from kernelpool.errors import BackendError
        if os.getuid() == 0:
            os.setuid(65534)
        for call in (connect, lambda: asyncio.run(DockerBackend().sweep())):
            try:
                call()
            except BackendError as error:
                print(error)
    """
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := str(tmp_path / "docker.sock"))
        listener.listen()
        os.chmod(path, 0)
        env = os.environ | {"DOCKER_HOST": f"unix://{path}"}
        lines = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert lines.count("No permission") == lines.count("docker group") == 2


def test_unknown_backend_is_a_bad_setting() -> None:
    with pytest.raises(ValueError, match="'auto', 'docker', 'podman', 'oci'"):
        create_backend("vm")


def test_package_imports_where_there_is_no_posix() -> None:
    script = "import sys; sys.modules.update(fcntl=None, pwd=None); import kernelpool"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_docker_library_is_not_loaded_until_it_is_needed() -> None:
    script = "import sys, kernelpool.backends as b; b.create_backend('auto'); print(*sys.modules)"
    assert (
        "docker" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
    )
