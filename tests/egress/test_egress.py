"""A cell's HTTP and HTTPS, through the host, to servers that these tests start on loopback."""

import asyncio
import hashlib
import io
import logging
import random
import socket
import threading
import zipfile

import pytest

from kernelpool import Limits, Pool
from kernelpool.kernel import proxy
from kernelpool.kernel.proxy import resolve as unpatched_resolve
from kernelpool.limits import MIB
from support.cells import evaluate, in_thread, value_of
from support.waiting import eventually

HELPERS = """
import hashlib, os, socket, urllib.request
def get(url, data=None, **options):
    try:
        with urllib.request.urlopen(url, data, **options) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
def dial(data):
    port = int(os.environ['http_proxy'].rpartition(':')[2])
    connection = socket.create_connection(('127.0.0.1', port))
    connection.sendall(data.encode('latin-1'))
    return connection
def raw(data):
    with dial(data) as connection:
        return connection.makefile('rb').read().decode()
"""


@pytest.fixture(scope="module")
def site(network):
    network.names |= {"api.test": ["127.0.0.1"], "a.cdn.test": ["127.0.0.1"]}
    return network.serve()


@pytest.fixture(scope="module")
def secure(network, certificate):
    network.names["secure.test"] = ["127.0.0.1"]
    return network.serve(tls=certificate[1])


@pytest.fixture(scope="module")
def hidden(network, site):
    """On the allowed port, at a loopback address that is not listed."""
    return network.serve("127.0.0.2", site.port)


@pytest.fixture(scope="module")
def options(pool_options, site, secure):
    hosts = [f"{host}:{site.port}" for host in ("api.test", "*.cdn.test", "127.0.0.1")]
    hosts += [f"{host}:{secure.port}" for host in ("secure.test", "127.0.0.1")]
    urls = f"API = 'http://api.test:{site.port}'; SECURE = 'https://secure.test:{secure.port}'"
    setup = f"{HELPERS}\n{urls}; PORT = {site.port}"
    return pool_options | {"allow_hosts": hosts, "setup": setup}


@pytest.fixture(scope="module")
def pool(options):
    with Pool(**options) as pool:
        yield pool


@pytest.fixture(scope="module")
def cells(pool, certificate):
    with pool.lease(tools={"ping": lambda: "pong"}) as session:
        session.files.write("cert.pem", certificate[0])
        yield session


@pytest.fixture(autouse=True)
def clean_slate(network, site):
    network.lookups.clear()
    site.seen.clear()
    site.released.clear()
    yield
    site.released.set()


def test_urllib_reaches_names_wildcards_and_addresses(cells, site):
    for host in ("api.test", "A.cdn.test.", "127.0.0.1"):
        assert evaluate(cells, f"get('http://{host}:{site.port}/?q=1')") == (200, "hello")
    assert [path for path, _ in site.seen] == ["/?q=1"] * 3


def test_requests_reaches_http_and_https_with_the_servers_own_certificate(cells):
    code = "import requests; [requests.get(url, verify='cert.pem').text for url in (API, SECURE)]"
    assert evaluate(cells, code) == ["hello", "hello"]
    assert cells.run("requests.get(SECURE)").error.name == "SSLError"


def test_pandas_reads_a_url(cells, site):
    site.pages["/sales.csv"] = b"region,total\nnorth,3\nsouth,4\n"
    assert (
        evaluate(cells, "import pandas; int(pandas.read_csv(API + '/sales.csv').total.sum())") == 7
    )


@pytest.mark.parametrize("url", ["API", "SECURE"])
def test_large_bodies_arrive_whole_both_ways(cells, site, secure, url):
    site.pages["/big"] = secure.pages["/big"] = body = random.randbytes(12 * MIB)
    code = f"""
import requests
body = requests.get({url} + '/big', verify='cert.pem').content
pieces = (body[i:i + 100_000] for i in range(0, len(body), 100_000))
sent = [requests.post({url}, data, verify='cert.pem').text for data in (body, pieces)]
[hashlib.sha256(body).hexdigest(), *sent]
"""
    assert evaluate(cells, code) == [hashlib.sha256(body).hexdigest()] * 3


@pytest.mark.parametrize(("scheme", "port"), [("http", 80), ("https", 443)])
def test_refusal_names_the_host_and_the_allowed_ones(cells, network, options, scheme, port):
    result = cells.run(f"urllib.request.urlopen('{scheme}://blocked.test/')")
    words = (
        f"The sandbox blocked blocked.test:{port}: it is not an allowed host. "
        f"Allowed hosts: {', '.join(options['allow_hosts'])}."
    )
    assert words in result.error.value
    assert result.notice == words
    assert network.lookups == []  # a look-up alone would carry the name out
    assert cells.run("1").notice is None


def test_refusal_is_told_even_if_the_cell_swallows_it(cells):
    result = cells.run("get('http://api.test:1/')[0]")
    assert value_of(result) == 403
    assert "blocked api.test:1" in result.to_text()


def test_refusal_reaches_a_client_that_is_still_sending(cells):
    assert evaluate(cells, "get('http://blocked.test/', bytes(20_000_000))[0]") == 403


def test_redirect_is_checked_like_any_request(cells, hidden):
    assert evaluate(cells, "get(f'{API}/redirect?http://a.cdn.test:{PORT}/')") == (200, "hello")
    status, text = evaluate(cells, "get(f'{API}/redirect?http://127.0.0.2:{PORT}/')")
    assert status == 403 and "blocked 127.0.0.2" in text
    assert hidden.seen == []


def test_allowed_name_that_leads_to_a_private_address_is_refused(cells, network, hidden):
    network.names["inside.cdn.test"] = ["127.0.0.2"]
    status, text = evaluate(cells, "get(f'http://inside.cdn.test:{PORT}/')")
    assert status == 403 and "a private address that is not listed" in text
    assert "127.0.0.2" not in text
    assert hidden.seen == []


def test_host_connects_to_the_address_that_it_checked(cells, network, hidden):
    answers = [["127.0.0.2", "127.0.0.1"], ["127.0.0.2"]]

    async def rebinding():
        return answers.pop(0)

    network.names["shifty.cdn.test"] = rebinding
    code = "get(f'http://shifty.cdn.test:{PORT}/')[0]"
    assert [evaluate(cells, code), evaluate(cells, code)] == [200, 403]
    assert network.lookups == ["shifty.cdn.test"] * 2
    assert hidden.seen == []


async def test_resolve_gives_each_of_the_systems_addresses_once(monkeypatch):
    addresses = [("::1", 80, 0, 0), ("127.0.0.1", 80), ("127.0.0.1", 80)]
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda *_, **__: [(0, 0, 0, "", p) for p in addresses]
    )
    assert await unpatched_resolve("api.test", 80) == ["::1", "127.0.0.1"]


def test_server_gets_one_request_with_the_host_that_was_checked(cells, site):
    request = (
        f"POST http://api.test:{site.port}/one HTTP/1.1\r\nHost: other.test\r\n"
        "Proxy-Authorization: x\r\nContent-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n"
        "0\r\n\r\nGET /two HTTP/1.1\r\nHost: other.test\r\n\r\n"
    )
    assert evaluate(cells, f"raw({request!r})").count("HTTP/1.1 200") == 1
    [(path, headers)] = site.seen
    assert path == "/one" and headers.get_all("Host") == [f"api.test:{site.port}"]
    assert "Content-Length" not in headers and "Proxy-Authorization" not in headers


@pytest.mark.parametrize(
    "line",
    [
        "\x16\x03\x01\xff",
        "GET / HTTP/1.1",
        "GET ftp://api.test/ HTTP/1.1",
        "GET http://api.test:99999/ HTTP/1.1",
        "GET http://[api.test/ HTTP/1.1",
        "CONNECT api.test HTTP/1.1",
        pytest.param("GET /" + "x" * 200_000, id="endless"),
    ],
)
def test_malformed_request_gets_400(cells, site, line):
    request = f"{line}\r\nHost: api.test\r\n\r\n"
    assert evaluate(cells, f"dial({request!r}).recv(12)") == b"HTTP/1.1 400"
    assert site.seen == []


def test_faults_of_an_allowed_host_are_not_called_refusals(cells):
    status, text = evaluate(cells, "get(f'http://unknown.cdn.test:{PORT}/')")
    assert status == 502 and "is allowed, but its name was not found" in text
    assert evaluate(cells, "get(API + '/rude')") == (
        502,
        "The host hung up, or did not answer in HTTP.",
    )


def test_each_decision_is_logged_without_the_path(cells, site, caplog):
    with caplog.at_level(logging.INFO, "kernelpool.egress"):
        evaluate(cells, "get(API + '/?token=secret'), get('http://blocked.test/secret')")
    assert [r.message for r in caplog.records if r.name == "kernelpool.egress"] == [
        f"allowed api.test:{site.port} for sandbox {cells.sandbox_id}: connecting to 127.0.0.1",
        f"blocked blocked.test:80 for sandbox {cells.sandbox_id}: it is not an allowed host",
    ]


def test_sandbox_still_has_no_network_of_its_own(cells, site):
    assert evaluate(cells, "open('/proc/net/route').readlines()[1:]") == []
    result = cells.run("socket.create_connection(('127.0.0.1', PORT))")
    assert result.error.name == "ConnectionRefusedError"
    assert site.seen == []


def test_connections_past_the_cap_wait_and_leave_room_for_tools(cells, site):
    evaluate(cells, "many = [dial(f'GET {API}/hang HTTP/1.0\\r\\n\\r\\n') for _ in range(40)]")
    eventually(lambda: len(site.seen) >= 24)
    assert evaluate(cells, "[tools.ping() for _ in range(20)][-1]") == "pong"
    assert len(site.seen) == 24
    site.released.set()
    assert evaluate(cells, "sum(c.makefile().read().endswith('released') for c in many)") == 40


@pytest.mark.parametrize("tunnel", ["", "CONNECT api.test:{PORT} HTTP/1.0\\r\\n\\r\\n"])
def test_connections_that_a_cell_gave_up_are_freed(cells, site, monkeypatch, tunnel):
    monkeypatch.setattr(proxy, "LINGER_SECONDS", 0.1)
    request = f"f'{tunnel}GET {{API}}/hang HTTP/1.0\\r\\n\\r\\n'"
    evaluate(cells, f"many = [dial({request}) for _ in range(24)]")
    eventually(lambda: len(site.seen) == 24)
    evaluate(cells, "for c in many: c.shutdown(socket.SHUT_WR)")
    assert evaluate(cells, "get(API)") == (200, "hello")


def test_lookups_that_hang_count_until_they_end(cells, network, monkeypatch):
    monkeypatch.setattr(proxy, "CONNECT_SECONDS", 0.01)
    released = threading.Event()

    async def hanging():
        await asyncio.wrap_future(in_thread(released.wait, 120))
        return []

    network.names["slow.cdn.test"] = hanging
    try:
        code = "{get(f'http://slow.cdn.test:{PORT}/')[0] for _ in range(20)}"
        assert evaluate(cells, code) == {502}
        assert len(network.lookups) == proxy.MAX_LOOKUPS
    finally:
        released.set()


def test_deadline_holds_while_a_server_hangs(session):
    assert session.run("get(API + '/hang')", timeout=0.3).status == "timeout"
    assert evaluate(session, "get(API)") == (200, "hello")


def test_bytes_are_capped_for_each_sandbox_and_both_ways(make_pool, options, site):
    site.pages["/part"] = b"x" * 600_000
    session = make_pool(**options | {"limits": Limits(egress="1m")}).lease()
    assert evaluate(session, "get(API, bytes(600_000))[0]") == 200
    result = session.run("get(API + '/part')")
    assert result.error.name == "IncompleteRead"
    assert "it has used its 1 MiB of traffic" in result.notice
    assert evaluate(session, "get(API)[0]") == 429
    assert len(site.seen) == 2
    session.reset()
    assert evaluate(session, "get(API + '/part')[0]") == 200


def test_own_server_of_a_cell_is_reached_directly(make_pool):
    code = """
import http.server, threading
own = http.server.HTTPServer(('127.0.0.1', 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=own.serve_forever, daemon=True).start()
get(f'http://127.0.0.1:{own.server_port}/')[0]
"""
    assert value_of(make_pool(allow_hosts=["api.test"], setup=HELPERS).run(code)) == 200


def test_without_allow_hosts_there_is_no_proxy(make_pool):
    code = (
        "import os; [n for n in os.environ if 'proxy' in n.lower()], os.path.ismount('/packages')"
    )
    assert value_of(make_pool().run(code)) == ([], False)


def wheel():
    files = {
        "teapot.py": "SPOUT = 418\n",
        "teapot-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: teapot\nVersion: 1.0\n",
        "teapot-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "teapot-1.0.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def test_pip_installs_on_a_capped_tmpfs_that_is_lost_with_the_sandbox(session, secure, certificate):
    name = "teapot-1.0-py3-none-any.whl"
    secure.pages |= {"/simple/teapot/": f'<a href="/{name}">w</a>'.encode(), f"/{name}": wheel()}
    session.files.write("cert.pem", certificate[0])
    assert "%pip install" in session.run("import teapot").notice

    install = session.run("%pip install --cert cert.pem --index-url {SECURE}/simple teapot")
    assert "Successfully installed teapot-1.0" in install.stdout, install.to_text()
    assert install.files == []
    spout, path = evaluate(session, "import teapot; teapot.SPOUT, teapot.__file__")
    assert spout == 418 and path.startswith("/packages/")

    fill = "os.posix_fallocate(os.open('/packages/x', os.O_CREAT | os.O_WRONLY), 0, 129 << 20)"
    assert "No space left" in session.run(fill).error.value
    assert session.run("os._exit(1)").workspace == "kept"
    assert session.run("import teapot").error.name == "ModuleNotFoundError"


def test_commands_and_further_kernels_have_the_proxy(cells, site):
    fetch = "python -c 'import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).status)'"
    assert cells.exec(f"{fetch} http://api.test:{site.port}/").stdout == "200\n"
    refused = cells.run(f"{fetch} http://other.test:{site.port}/", language="bash")
    assert "403" in refused.stderr and "other.test" in refused.notice
