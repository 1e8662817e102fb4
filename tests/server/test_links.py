"""Signed download links."""

import time

import pytest

from kernelpool.pool import LocalPool
from kernelpool.server import signing
from kernelpool.server.service import Service
from support.server import OTHER_TOKEN, TOKEN

ODD = "a b/[x](y) ?#%2F é.html"


def link(server, key, path, content=None, client=None, **fields):
    client = client or server.http
    if content is not None:
        code = (
            f"import os; os.makedirs('a b', exist_ok=True); open({path!r}, 'w').write({content!r})"
        )
        assert client.post(f"/v1/sessions/{key}/run", json={"code": code}).json()["ok"]
    return client.post(f"/v1/sessions/{key}/links", json={"path": path, **fields})


@pytest.fixture
def browser(server):
    with server.client() as client:
        yield client


def test_link_gives_one_file_as_a_download_with_no_token(server, browser):
    url = link(server, "a%2Fb", ODD, "<script>1</script>").json()["url"]
    reply = browser.get(url)

    assert (reply.status_code, reply.text) == (200, "<script>1</script>")
    assert reply.headers["content-disposition"].startswith("attachment;")
    assert reply.headers["content-type"] == "application/octet-stream"
    assert browser.get(url, headers={"Range": "bytes=1-6"}).text == "script"
    assert browser.head(url).headers["content-length"] == "18"
    assert browser.put(url, content=b"x").status_code == 405
    assert TOKEN not in url


def test_no_part_of_a_link_can_be_changed(server, browser):
    link(server, "mine", "private", "secret")
    link(server, "also", "shared", "secret")
    url = link(server, "mine", "shared", "fine").json()["url"]
    with server.client(OTHER_TOKEN) as other:
        assert link(server, "mine", "shared", client=other).status_code == 404
        theirs = link(server, "mine", "shared", "secret", other).json()["url"]
        assert other.get(url).text == "fine"
    bare, signature = url.split("?signature=")
    lease, expires, digest = signature.split("-")
    changed = [
        url.replace("/shared?", "/private?"),
        url.replace("/mine/", "/also/"),
        f"{theirs.split('?')[0]}?signature={signature}",
        f"{bare}?signature={lease}-{int(expires) + 1}-{digest}",
        f"{bare}?signature={'0' * 16}-{expires}-{digest}",
        url[:-1],
        bare,
    ]
    assert [server.http.get(each).status_code for each in changed] == [403] * len(changed)
    assert browser.get(f"/v1/sessions/mine/files/shared?signature={signature}").status_code == 401


def test_link_ends_with_its_time_its_file_and_its_session(server, browser, monkeypatch):
    url = link(server, "ending", "f", "first", expires_in=60).json()["url"]
    with monkeypatch.context() as patch:
        later = time.time() + 62
        patch.setattr(signing, "time", type("clock", (), {"time": lambda: later}))
        assert "expired" in browser.get(url).json()["error"]["message"]
    server.http.delete("/v1/sessions/ending/files/f")
    assert browser.get(url).status_code == 404
    server.http.delete("/v1/sessions/ending")
    link(server, "ending", "f", "of a later session")
    assert browser.get(url).status_code == 410


def test_what_cannot_be_linked_is_refused(server):
    link(server, "bad", "a b/f", "")
    statuses = [link(server, "bad", path).status_code for path in ("nope", "a b", "../etc/passwd")]
    assert statuses == [404, 409, 403]
    for seconds in (0, 8 * 86_400):
        assert link(server, "bad", "a b/f", expires_in=seconds).status_code == 422
    for bad in ({"public_url": "sandbox.example.com"}, {"session_header": "X Chat"}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            Service(LocalPool(), **bad)


def test_link_outlasts_a_restart_and_a_new_token_but_not_a_lockout(make_server, tmp_path):
    options = {"store": tmp_path / "store", "public_url": "https://files.example.com/kp/"}
    first = make_server(tokens=[], tenants={"acme": {"tokens": [TOKEN]}}, **options)
    with first.client(TOKEN) as client:
        url = link(first, "chat", "f", "stored", client).json()["url"]
    first.close()
    route = url.removeprefix("https://files.example.com/kp")

    second = make_server(tokens=[], tenants={"acme": {"tokens": [OTHER_TOKEN]}}, **options)
    assert second.http.get(route, headers={"Host": "files.example.com"}).text == "stored"
    assert second.stats().leased == 0
    second.call(lambda: second.service.reload([], {"acme": {"tokens": []}}))
    assert second.http.get(route).status_code == 410
