"""TLS, and the probes that need no token."""

import asyncio
import json
import shutil
import ssl
import subprocess
import threading

import httpx
import pytest
from websockets.sync.client import connect as open_websocket

from kernelpool import BackendError, connect, connect_async
from kernelpool.backends.docker.backend import DockerBackend
from kernelpool.cli import main
from support.cells import evaluate, in_thread
from support.daemons import make_certificates
from support.server import TOKEN, Command, Server
from support.waiting import eventually


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    make_certificates(folder := tmp_path_factory.mktemp("tls"))
    return folder


@pytest.fixture(scope="module")
def service(folder):
    for name in ("cert.pem", "key.pem"):
        shutil.copy(folder / "server" / name, folder)
    (folder / "kernelpool.toml").write_text(
        f'tls_cert = "cert.pem"\ntls_key = "key.pem"\n[tenants.acme]\ntokens = ["{TOKEN}"]'
    )
    with Command(folder, "--config", folder / "kernelpool.toml") as service:
        yield service


async def test_clients_and_websockets_work_over_tls(service, folder, capsys, monkeypatch):
    ca = folder / "server/cert.pem"
    assert service.url.startswith("https://")
    with connect(service.url, token=TOKEN, ca=ca) as pool:
        assert evaluate(pool.lease("chat"), "x = 42; x") == 42

    trusting = ssl.create_default_context(cafile=ca)
    url = f"{service.url}/api/kernels"
    kernel = httpx.post(f"{url}?token={TOKEN}", verify=trusting, trust_env=False, timeout=120)
    channels = f"{url.replace('https', 'wss')}/{kernel.json()['id']}/channels?token={TOKEN}"
    with open_websocket(channels, ssl=trusting, proxy=None) as websocket:
        assert websocket.response.headers["x-request-id"]

    port = service.url.rpartition(":")[2]
    ps = ["ps", "--config", str(folder / "kernelpool.toml"), "--port", port, "--ca", str(ca)]
    assert await asyncio.to_thread(main, ps) == 0
    assert "  chat\n" in capsys.readouterr().out

    monkeypatch.setenv("KERNELPOOL_CA", str(ca))
    async with connect_async(service.url, token=TOKEN) as pool:
        assert (await (await pool.get("chat")).run("x")).value == "42"


def test_failure_of_tls_says_what_it_is(service, server, folder):
    ca = folder / "server/cert.pem"
    for url, trusted, error, cause in [
        (service.url, None, BackendError, "certificate .* not trusted: self.signed"),
        (service.url, folder / "client/cert.pem", BackendError, "certificate .* not trusted"),
        (service.url.replace("127.0.0.1", "localhost"), ca, BackendError, "Hostname mismatch"),
        (service.url.replace("https", "http"), None, BackendError, "use https://"),
        (server.url.replace("http", "https"), ca, BackendError, "TLS handshake .* use http://"),
        (server.url, ca, ValueError, "has no TLS"),
        (service.url, folder / "key.pem", ValueError, "ca: .* PEM file"),
        (service.url, folder / "missing", ValueError, "ca: .* No such file"),
    ]:
        with pytest.raises(error, match=cause):
            connect(url, token=TOKEN, ca=trusted)


def test_renewed_certificate_is_served_and_one_without_its_key_is_not(service, folder):
    def reloads():
        lines = map(json.loads, service.log().splitlines())
        return [line["event"] for line in lines if line.get("part") == "certificate"]

    for name, outcome, issuer in [
        ("cert.pem", "reload_failed", "server"),
        ("key.pem", "reloaded", "client"),
    ]:
        shutil.copy(folder / "client" / name, folder)
        eventually(lambda outcome=outcome: outcome in reloads())
        with connect(service.url, token=TOKEN, ca=folder / issuer / "cert.pem") as pool:
            assert pool.stats().max_sessions


def test_bad_certificate_stops_the_start_with_one_line(folder, capsys):
    command = "openssl pkey -in server/key.pem -aes128 -passout pass:secret -out locked.pem"
    subprocess.run(command.split(), cwd=folder, check=True)
    cert = f"--tls-cert={folder}/server/cert.pem"
    for arguments, cause in [
        ([cert], "cannot be used for TLS"),
        ([cert, f"--tls-key={folder}/client/key.pem"], "key values mismatch"),
        ([cert, f"--tls-key={folder}/locked.pem"], "encrypted"),
        ([cert, f"--tls-key={folder}/missing.pem"], "missing.pem: No such file"),
        ([f"--tls-key={folder}/server/key.pem"], "without tls_cert"),
    ]:
        assert main(["serve", "--port=0", *arguments]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


def test_probes_answer_while_the_image_is_built_and_requests_wait(pool_options, monkeypatch):
    built, open_backend = threading.Event(), DockerBackend.open

    async def open_slowly(backend, spec):
        await asyncio.to_thread(built.wait, 120)
        return await open_backend(backend, spec)

    monkeypatch.setattr(DockerBackend, "open", open_slowly)
    server = Server(**pool_options | {"backend": "docker"})
    starting = in_thread(server.__enter__)
    try:
        with server.client() as nobody:
            early = in_thread(server.http.post, "/v1/run", json={"code": "6 * 7"})
            assert nobody.get("/healthz").status_code == 200
            refusal = nobody.get("/readyz")
            assert (refusal.status_code, refusal.json()["error"]["type"]) == (503, "starting")
            assert nobody.get("/metrics").status_code == 401
            built.set()
            assert early.result().json()["value"] == "42"
            assert nobody.get("/readyz").status_code == 200
    finally:
        built.set()
        starting.result().close()


def test_readiness_follows_the_engine_with_no_request_to_prompt_it(make_server, monkeypatch):
    async def fail(*_, **__):
        raise BackendError("The engine is down.")

    server = make_server(backend="docker", warm=0)
    with server.client() as nobody:
        monkeypatch.setattr(DockerBackend, "start", fail)
        assert server.http.post("/v1/run", json={"code": "1"}).status_code == 503
        assert nobody.get("/readyz").status_code == 503
        assert nobody.get("/healthz").status_code == 200
        monkeypatch.undo()
        eventually(lambda: nobody.get("/readyz").status_code == 200)


def test_start_that_fails_ends_the_command_with_its_cause(tmp_path):
    command = Command(tmp_path, "--setup=1/0")
    command.process.communicate()
    assert command.process.returncode == 125
    assert "ZeroDivisionError" in command.log().splitlines()[-1]
