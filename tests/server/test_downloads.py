"""HEAD and Range, of a session that is awake and of one that sleeps."""

import os
import random
import socket

import httpx
import pytest

from kernelpool.kernel import Kernel
from kernelpool.store.folder import FolderContents
from support.server import Server

DATA = random.Random(0).randbytes(30_000_000)
END = len(DATA)


@pytest.fixture(scope="module")
def server(pool_options, tmp_path_factory):
    options = pool_options | {"store": tmp_path_factory.mktemp("downloads") / "store", "warm": 0}
    for key in ("asleep", "awake"):
        with Server(**options) as server:
            server.http.put(f"/v1/sessions/{key}/files/d/f", content=DATA)
            server.http.put(f"/v1/sessions/{key}/files/empty", content=b"")
            if key == "awake":
                yield server


@pytest.fixture(params=["awake", "asleep"])
def url(request):
    return f"/v1/sessions/{request.param}/files/d/f"


def test_head_has_the_headers_of_get(server, url):
    head, whole = server.http.head(url), server.http.get(url)
    assert (head.content, whole.content == DATA) == (b"", True)
    assert (head.headers["content-length"], head.headers["accept-ranges"]) == (str(END), "bytes")
    own = {"date": "", "x-request-id": ""}
    assert {**head.headers, **own} == {**whole.headers, **own}
    assert server.http.head(f"{url}x").status_code == 404
    assert server.http.head(url.removesuffix("/f")).status_code == 409


@pytest.mark.parametrize(
    ("asked", "start", "end"),
    [
        ("0-0", 0, 1),
        ("4194300-5300000", 4194300, 5300001),
        (f"{END - 3}-", END - 3, END),
        ("-5", END - 5, END),
        (f"{END - 1}-{2 * END}", END - 1, END),
        (f"-{2 * END}", 0, END),
    ],
)
def test_range_gives_those_bytes(server, url, asked, start, end):
    reply = server.http.get(url, headers={"Range": f"bytes={asked}"})
    assert (reply.status_code, reply.content == DATA[start:end]) == (206, True)
    assert reply.headers["content-range"] == f"bytes {start}-{end - 1}/{END}"


@pytest.mark.parametrize("asked", ["bytes=5-2", "bytes=0-1,4-5", "lines=1-2", "bytes=-"])
def test_range_that_is_not_understood_gives_the_whole_file(server, asked):
    reply = server.http.get("/v1/sessions/awake/files/d/f", headers={"Range": asked})
    assert (reply.status_code, len(reply.content)) == (200, END)


def test_range_outside_the_file_is_416(server, url):
    empty = url.replace("d/f", "empty")
    for at, asked, size in ((url, f"{END}-", END), (url, "-0", END), (empty, "0-", 0)):
        reply = server.http.get(at, headers={"Range": f"bytes={asked}"})
        assert (reply.status_code, reply.headers["content-range"]) == (416, f"bytes */{size}")
    assert server.http.get(empty).status_code == 200


def test_range_reads_little_more_than_it_gives(server, url, monkeypatch):
    sizes, call, read = [], Kernel.call, FolderContents.blob

    def counting(self, op, body=b"", **arguments):
        sizes.append(arguments.get("size", 0))
        return call(self, op, body, **arguments)

    monkeypatch.setattr(Kernel, "call", counting)

    def blob(*given):
        sizes.append(len(data := read(*given)))
        return data

    monkeypatch.setattr(FolderContents, "blob", blob)
    assert server.http.get(url, headers={"Range": "bytes=20000000-20000009"}).status_code == 206
    assert 10 <= sum(sizes) < 4_300_000
    assert server.http.get("/v1/sessions/asleep").json()["asleep"]


def test_download_resumes_only_if_the_file_is_the_same(server):
    url = "/v1/sessions/awake/files/resumed"
    server.http.put(url, content=b"first")
    headers = {"Range": "bytes=2-", "If-Range": server.http.head(url).headers["etag"]}
    server.http.post("/v1/sessions/awake/run", json={"code": "import os; os._exit(1)"})
    assert server.http.get(url, headers=headers).text == "rst"
    server.http.put(url, content=b"later")
    assert server.http.get(url, headers=headers).text == "later"


def test_file_that_is_replaced_on_its_way_is_cut_short_and_never_mixed(server):
    url = "/v1/sessions/awake/files/replaced"
    server.http.put(url, content=DATA)
    # Or Linux may grow the buffer until it holds the whole file.
    slow = httpx.HTTPTransport(socket_options=[(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**18)])
    with (
        httpx.Client(transport=slow, headers=server.http.headers, timeout=120) as http,
        http.stream("GET", server.url + url) as reply,
    ):
        server.http.put(url, content=os.urandom(END))
        pieces = []
        with pytest.raises(httpx.RemoteProtocolError):
            for piece in reply.iter_bytes():
                pieces.append(piece)
    assert DATA.startswith(b"".join(pieces))
    server.http.delete(url)


def test_file_that_cannot_be_read_is_an_error_before_any_header(server):
    code = "import os; os.mkfifo('pipe'); open('locked', 'w').write('x'); os.chmod('locked', 0)"
    server.http.post("/v1/sessions/awake/run", json={"code": code})
    for method in ("GET", "HEAD"):
        replies = (
            server.http.request(method, f"/v1/sessions/awake/files/{name}")
            for name in ("pipe", "locked")
        )
        assert [reply.status_code for reply in replies] == [400, 403]
