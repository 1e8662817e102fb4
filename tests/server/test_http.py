"""The /v1 routes, as a client with no library of ours sees them."""

import json
import socket

import nbformat
import pytest

from kernelpool.server.v1 import schemas
from support.cells import GATED, SLEEP, in_thread
from support.server import OTHER_TOKEN, TOKEN
from support.waiting import eventually

EVENTS = {"Accept": "text/event-stream"}
CHAT = "/v1/sessions/chat"


def run(client, code, route=CHAT):
    reply = client.post(f"{route}/run", json={"code": code})
    assert reply.status_code == 200, reply.text
    return reply.json()


def events(reply):
    for line in reply.iter_lines():
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            yield name, json.loads(line.removeprefix("data: "))


def send(server, method, path, body=b"", headers="", length=None):
    """A request whose reply nobody reads."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", server.port))
    head = (
        f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n{headers}"
        f"Content-Type: application/json\r\nContent-Length: {length or len(body)}\r\n\r\n"
    )
    connection.sendall(head.encode() + body)
    return connection


def cell(code):
    return json.dumps({"code": code, "timeout": 600}).encode()


def test_first_cell_makes_the_session_and_the_reply_is_as_described(server):
    assert server.http.get(CHAT).status_code == 404
    run(server.http, "x = 41")
    result = run(server.http, "print('hé'); x + 1")
    assert (result["stdout"], result["value"], result["text"]) == ("hé\n", "42", "hé\n42")
    assert set(result) == set(schemas.Result.model_fields)
    assert "x" in [v["name"] for v in server.http.get(f"{CHAT}/variables").json()["variables"]]
    book = nbformat.reads(server.http.get(f"{CHAT}/notebook").text, 4)
    nbformat.validate(book)
    assert "x = 41" in [each.source for each in book.cells]


def test_output_streams_while_the_cell_runs(server):
    body = {"code": GATED + "7"}
    with server.http.stream("POST", f"{CHAT}/run", json=body, headers=EVENTS) as reply:
        assert reply.headers["content-type"].startswith("text/event-stream")
        stream = events(reply)
        name, output = next(stream)
        assert (name, output["text"].strip()) == ("output", "started")
        server.http.put(f"{CHAT}/files/go")
        *_, (name, result) = stream
    assert (name, result["value"]) == ("result", "7")


def test_each_token_sees_only_its_own_sessions(server):
    run(server.http, "mine = 1")
    unkeyed = server.http.post("/v1/sessions").json()
    with server.client(OTHER_TOKEN) as other:
        assert other.get("/v1/sessions").json() == {"sessions": [], "complete": True}
        assert other.get("/dashboard.json").json()["sessions"] == []
        for route in (CHAT, f"/v1/sessions/{unkeyed['name']}"):
            for tail in ("", "/variables", "/files", "/checkpoint", "/notebook"):
                assert other.get(route + tail).status_code == 404
            assert other.delete(route).status_code == 404
        stolen = {"Kernelpool-Lease": server.http.get(CHAT).json()["lease"]}
        assert other.get(CHAT, headers=stolen).status_code == 410
        assert run(other, "'mine' in dir()")["value"] == "False"
        assert other.delete(CHAT).status_code == 204
    assert run(server.http, "mine")["value"] == "1"
    assert server.http.delete(f"/v1/sessions/{unkeyed['name']}").status_code == 204


def test_file_from_a_sandbox_is_a_download_and_never_a_page(server):
    run(server.http, r"""open('a"\r\nSet-Cookie: é.html', 'w').write('<script>1</script>')""")
    reply = server.http.get(f"{CHAT}/files/a%22%0D%0ASet-Cookie:%20%C3%A9.html")
    assert reply.text == "<script>1</script>"
    assert reply.headers["content-type"] == "application/octet-stream"
    assert reply.headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in reply.headers["content-security-policy"]
    name = "a%22%0D%0ASet-Cookie%3A%20%C3%A9.html"
    assert reply.headers["content-disposition"] == f"attachment; filename*=UTF-8''{name}"


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/v1/run", b"{", 422, "not JSON"),
        ("POST", "/v1/run", b"[" * 100_000, 400, "body"),
        ("POST", "/v1/run", b"[]", 422, "JSON object"),
        ("POST", "/v1/run", b"{}", 422, "code"),
        ("POST", "/v1/run", b'{"code": 1}', 422, "code"),
        ("POST", "/v1/run", b'{"code": "", "timout": 1}', 422, "timout"),
        ("POST", "/v1/run", b'{"code": "", "\\ud800": 1}', 422, ""),
        ("POST", "/v1/run", b'{"code": "", "timeout": NaN}', 422, "timeout"),
        ("POST", "/v1/run", b'{"code": "", "timeout": 1%b}' % (b"0" * 400), 422, "timeout"),
        ("POST", "/v1/sessions/new/run", b'{"code": "", "timeout": 0}', 422, "timeout"),
        ("POST", "/v1/sessions/new/run", cell("#" * 2**22 + "#"), 413, "4 MiB"),
        ("POST", "/v1/sessions/a%0Ab/run", cell(""), 400, "key"),
        ("POST", "/v1/sessions/%FF/run", cell(""), 400, "key"),
        ("POST", "/v1/sessions", b'{"key": ""}', 400, "key"),
        ("POST", "/v1/sessions/new/reset", b"", 404, "new"),
        ("POST", "/v1/restore", b"junk", 400, "The body is not a kernelpool checkpoint"),
        ("PUT", "/v1/sessions/new/files/..%2Fetc", b"", 403, "/workspace"),
        ("PUT", "/v1/sessions/new/files/a%00b", b"", 400, "name"),
        ("PUT", f"{CHAT}/files/", b"", 409, "directory"),
        ("GET", f"{CHAT}/files/absent", b"", 404, "absent"),
        ("GET", f"{CHAT}/files?recursive=perhaps", b"", 422, "recursive"),
        ("GET", "/v1/run", b"", 405, "Method"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_its_cause_and_costs_no_sandbox(server, method, path, body, status, cause):
    run(server.http, "")
    leases = server.stats().leases
    headers = {"Content-Type": "application/json"}
    reply = server.http.request(method, path, content=body, headers=headers)
    assert reply.status_code == status, reply.text
    assert cause in reply.json()["error"]["message"]
    assert server.stats().leases == leases


@pytest.mark.parametrize("headers", ["", "Accept: text/event-stream\r\n"], ids=["json", "events"])
def test_client_that_vanishes_stops_its_cell(server, headers):
    run(server.http, "import os; kept = 1")
    with send(server, "POST", f"{CHAT}/run", cell(f"open('on', 'w')\n{SLEEP}"), headers):
        eventually(lambda: server.http.get(f"{CHAT}/files/on").is_success)
    assert run(server.http, "os.remove('on'); kept")["value"] == "1"

    before = server.stats().leased
    with send(server, "POST", "/v1/run", cell(SLEEP), headers):
        eventually(lambda: server.stats().leased > before)
    eventually(lambda: server.stats().leased == before)


def test_upload_that_is_cut_leaves_the_old_file(server):
    server.http.put(f"{CHAT}/files/whole", content=b"old")
    with send(server, "PUT", f"{CHAT}/files/whole", b"half", length=8) as connection:
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)
    assert server.http.get(f"{CHAT}/files/whole").content == b"old"


def test_clients_that_read_nothing_block_no_one_and_delay_no_deadline(server):
    run(server.http, "open('large', 'wb').write(bytes(20_000_000))")
    flood = "for _ in range(8): display({'text/html': 'x' * 1_500_000}, raw=True)\n"
    body = json.dumps({"code": f"{flood}while True: pass", "timeout": 1}).encode()
    cells = server.stats().cells
    with (
        send(server, "GET", f"{CHAT}/files/large") as download,
        send(server, "PUT", f"{CHAT}/files/slow", b"half", length=8),
    ):
        download.recv(1)
        server.http.delete(f"{CHAT}/files/large")
        with send(server, "POST", f"{CHAT}/run", body, "Accept: text/event-stream\r\n"):
            eventually(lambda: server.stats().cells > cells)
            assert run(server.http, "1 + 1")["value"] == "2"
    assert server.stats().ends["timeout"] == 1


def test_full_pool_says_when_to_retry_and_a_waiter_that_left_takes_no_place(make_server):
    server = make_server(warm=0, max_sessions=1, max_waiting=1, lease_timeout=600)
    run(server.http, "")
    with send(server, "POST", "/v1/sessions/left/run", cell("")):
        eventually(lambda: server.stats().waiting)
        for headers in ({}, EVENTS):
            reply = server.http.post("/v1/run", json={"code": ""}, headers=headers)
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
            assert "has 1 leased, 1 waiting" in reply.json()["error"]["message"]
    eventually(lambda: not server.stats().waiting)
    waiter = in_thread(run, server.http, "2", "/v1")
    eventually(lambda: server.stats().waiting)
    server.http.delete(CHAT)
    assert waiter.result()["value"] == "2"
    assert server.stats().leased == 0


def test_name_of_an_ended_session_without_a_key_makes_no_new_one(server, caplog):
    caplog.set_level("INFO", "kernelpool")
    name = server.http.post("/v1/sessions").json()["name"]
    route = f"/v1/sessions/{name}"
    assert run(server.http, "1", route)["ok"]
    assert [r.fields["session"] for r in caplog.records if r.msg == "lease"] == [name]
    server.http.delete(route)
    assert server.http.post(f"{route}/run", json={"code": "1"}).status_code == 410
    assert server.http.put(f"{route}/files/a").status_code == 410
    assert server.http.get(route).status_code == 404


def test_form_is_not_stored_as_if_it_were_the_file(server):
    reply = server.http.put("/v1/sessions/form/files/a.csv", files={"file": b"a,b"})
    assert reply.status_code == 415
    assert "curl -T" in reply.json()["error"]["message"]
