"""What stands before every route: token, Host, Origin, and the size of a body."""

import contextlib
import re
import socket

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect as open_websocket

from kernelpool import Limits
from kernelpool.pool import LocalPool
from kernelpool.server import guard, runner
from kernelpool.server.app import create_app
from kernelpool.server.service import Service
from support.server import OTHER_TOKEN, TOKEN, Server


@pytest.fixture(scope="module")
def server(pool_options):
    options = pool_options | {"warm": 0, "limits": Limits(memory="512m", workspace="1m")}
    with Server(server_names=["sandbox.example"], **options) as server:
        yield server


def raw(server, request):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        with contextlib.suppress(ConnectionError):
            connection.sendall(request.encode("latin-1"))
            return connection.recv(65536).decode()
        return ""


def test_every_route_but_the_probes_needs_a_token(server):
    described = server.http.get("/openapi.json").json()["paths"]
    frontends = create_app(Service(LocalPool())).frontends
    paths = {re.sub("{.*?}", "x", path) for path in described}
    paths |= {
        path + tail for frontend in frontends for path in frontend.paths for tail in ("", "/x")
    }
    assert {"/", "/metrics", "/v1/sessions/x/run"} < paths
    with server.client() as nobody, server.client("wrong-token") as stranger:
        for path in {
            *paths,
            "/openapi.json",
            "/healthz/",
            "/readyz/",
            "/healthz/%2E%2E/metrics",
        } - {"//x"}:
            for method in ("GET", "POST", "PUT", "DELETE", "OPTIONS"):
                for client in (nobody, stranger):
                    # A link's credential is its signature, and these have none.
                    refusals = (403, 404, 405) if path.startswith("/links") else (401,)
                    assert client.request(method, path).status_code in refusals, (method, path)
        assert nobody.get("/healthz").json() == nobody.get("/readyz").json() == {"status": "ok"}
    assert server.stats().leases == 0


@pytest.mark.parametrize(
    ("authorization", "status"),
    [
        (f"Bearer {TOKEN}", 200),
        (f"bearer  {OTHER_TOKEN}", 200),
        (f"token {TOKEN}", 200),
        (TOKEN, 401),
        (f"Basic {TOKEN}", 401),
        (f"Bearer {TOKEN[:-1]}", 401),
        (f"Bearer {TOKEN}x", 401),
        ("Bearer", 401),
        ("Bearer é".encode(), 401),
    ],
)
def test_forms_of_authorization(server, authorization, status):
    reply = server.http.get("/v1/sessions", headers={"Authorization": authorization})
    assert reply.status_code == status
    assert TOKEN[:-1] not in reply.text


@pytest.mark.parametrize("path", ["/v1/sessions", "/metrics", "/dashboard.json", "/"])
def test_ways_that_other_doors_take_a_token_do_not_open_these(server, path):
    with server.client() as client:
        reply = client.get(path, params={"token": TOKEN}, headers={"X-API-KEY": TOKEN})
    assert reply.status_code == 401


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("localhost:8000", None, 200),
        ("[::1]:8000", "http://[::1]:8000", 200),
        ("Sandbox.Example.", None, 200),
        ("127.0.0.1:8000", "https://sandbox.example", 200),
        ("rebound.example:8000", None, 403),
        ("rebound.example:8000", "http://rebound.example:8000", 403),
        ("localhost.rebound.example", None, 403),
        ("127.0.0.1.rebound.example", None, 403),
        ("localhost@rebound.example", None, 403),
        ("localhost:8000", "http://localhost:3000", 403),
        ("localhost:8000", "https://sandbox.example.rebound.example", 403),
        ("localhost:8000", "null", 403),
    ],
)
def test_host_and_origin(server, host, origin, status):
    headers = {"Host": host} | ({"Origin": origin} if origin else {})
    reply = server.http.get("/v1/sessions", headers=headers)
    assert reply.status_code == status
    assert "access-control-allow-origin" not in reply.headers


@pytest.mark.parametrize(
    ("token", "origin", "status"), [("wrong", None, 401), (TOKEN, "http://rebound.example", 403)]
)
def test_websockets_are_guarded_too(server, token, origin, status):
    with pytest.raises(InvalidStatus) as refused:
        open_websocket(
            f"ws://127.0.0.1:{server.port}/api/kernels/x/channels",
            additional_headers={"Authorization": f"token {token}"},
            origin=origin,
            proxy=None,
        )
    assert refused.value.response.status_code == status


@pytest.mark.parametrize(
    ("method", "path", "size", "limit"),
    [("POST", "/v1/run", 17, "16 MiB"), ("PUT", "/v1/sessions/a/files/big", 2, "1 MiB")],
)
def test_body_over_its_limit_is_refused_and_costs_no_sandbox(server, method, path, size, limit):
    pieces = [b" " * 2**20] * size
    for content in (b"".join(pieces), iter(pieces)):  # with a length, and without
        reply = server.http.request(method, path, content=content)
        assert reply.status_code == 413
        assert limit in reply.json()["error"]["message"]
        assert ("limits.disk" in reply.text) == (method == "PUT")
    assert server.stats().leases == 0


def test_body_that_stalls_is_given_up(server, monkeypatch):
    monkeypatch.setattr(guard, "BODY_GAP_SECONDS", 0.1)
    head = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Length: 9\r\n\r\n"
    assert raw(server, f"POST /v1/run HTTP/1.1\r\n{head}{{").startswith("HTTP/1.1 408")


@pytest.mark.parametrize("start", ["", "GET /healthz HT"])
def test_connection_that_never_makes_a_request_is_closed(server, monkeypatch, start):
    monkeypatch.setattr(runner, "KEEP_ALIVE_SECONDS", 0.1)
    assert raw(server, start) == ""


def test_endless_header_is_cut_off(server):
    reply = raw(server, "GET /healthz HTTP/1.1\r\nHost: localhost\r\nX: " + "x" * 2**20)
    assert not reply or reply.startswith(("HTTP/1.1 400", "HTTP/1.1 431"))


@pytest.mark.parametrize("token", ["short", "two words here", "ünïcödé-token"])
def test_poor_token_is_refused_and_not_repeated(token):
    with pytest.raises(ValueError, match="8 or more") as refused:
        Service(LocalPool(), [token])
    assert token not in str(refused.value)
