"""Tokens that change while `kernelpool serve` runs, and the sessions that outlast them."""

import hashlib
import json
import signal
import tarfile
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect as open_websocket

from kernelpool import BackendError, PoolBusy, connect
from kernelpool.errors import StoreError
from kernelpool.pool import LocalPool
from kernelpool.server.service import Service
from kernelpool.store import Store
from support.cells import evaluate
from support.server import OTHER_TOKEN, TOKEN, Command, Server
from support.waiting import eventually

NEW_TOKEN = "a-token-that-came-later"


def hashed(token):
    return f"sha256:{hashlib.sha256(token.encode()).hexdigest()}"


def status(service, token, path="/v1/sessions"):
    headers = {"Authorization": f"Bearer {token}"}
    return httpx.get(service.url + path, headers=headers, trust_env=False, timeout=60).status_code


def reload(server, tokens=(), **tenants):
    tables = {name: {"tokens": given} for name, given in tenants.items()}
    server.call(lambda: server.service.reload(tokens, tables))


@pytest.fixture
def released_store(tmp_path):
    """What the first release's service stored for TOKEN: the sessions `chat` and `other`, each
    with its key in `x` and in notes.txt."""
    (folder := tmp_path / "store").mkdir(0o700)
    with tarfile.open(Path(__file__).with_name("released_store.tar.gz")) as sample:
        for member in sample:
            (folder / member.name).write_bytes(sample.extractfile(member).read())
    return folder


def test_rotating_a_token_in_the_file_loses_nothing_and_a_bad_file_changes_nothing(tmp_path):
    config = tmp_path / "kernelpool.toml"

    def reloads():
        lines = map(json.loads, service.log().splitlines())
        return [line for line in lines if line["event"].startswith("reload")]

    def after(change):
        before = len(reloads())
        change()
        return eventually(lambda: reloads()[before:])[0]

    def write(text):
        return after(lambda: config.write_text(text))

    config.write_text(
        f'[tenants.acme]\ntokens = ["{TOKEN}"]\nmax_timeout = "2m"\nmax_sessions = "9"'
    )
    with Command(tmp_path, "--config", config) as service, connect(service.url, token=TOKEN) as old:
        assert "Token:" not in service.said
        old.lease("chat").run("x = 42")
        headers = {"Authorization": f"Bearer {TOKEN}"}
        kernel = httpx.post(f"{service.url}/api/kernels", headers=headers, trust_env=False).json()
        route = f"/api/kernels/{kernel['id']}"
        channels = f"{service.url.replace('http', 'ws')}{route}/channels?token="

        with open_websocket(channels + TOKEN, proxy=None) as websocket:
            assert "not valid TOML" in write(f'[tenants.acme]\ntokens = ["{NEW_TOKEN}')["cause"]
            assert "no token and no tenant" in write("")["cause"]
            assert (status(service, TOKEN), status(service, NEW_TOKEN)) == (200, 401)
            assert websocket.ping().wait(60)

            write(f'[tenants.acme]\ntokens = ["{hashed(NEW_TOKEN)}"]')
            with pytest.raises(ConnectionClosedError, match=r"1008.*revoked"):
                while websocket.recv(60):
                    pass
        with pytest.raises(BackendError, match="refused the token"):
            old.get("chat")
        assert status(service, hashed(NEW_TOKEN)) == 401
        assert status(service, NEW_TOKEN, route) == 200
        with connect(service.url, token=NEW_TOKEN) as new:
            assert evaluate(new.get("chat"), "x") == 42

        assert after(lambda: service.process.send_signal(signal.SIGHUP))["event"] == "reloaded"
        assert TOKEN not in service.log() and NEW_TOKEN not in service.log()


@pytest.mark.parametrize("spell", [str, hashed])
def test_what_the_release_stored_for_a_plain_token_opens_and_is_adopted_for_good(
    released_store, pool_options, spell
):
    options = pool_options | {"store": released_store, "warm": 0}
    with Server([TOKEN], **options) as server, connect(server.url, token=TOKEN) as pool:
        assert evaluate(chat := pool.lease("chat"), "y = 1; x") == "chat"
        reload(server, acme=[spell(TOKEN)])
        assert evaluate(chat, "y") == 1

    # The token has passed to another tenant, which gets none of the sessions.
    tenants = {"acme": {"tokens": [NEW_TOKEN]}, "globex": {"tokens": [spell(TOKEN)]}}
    with Server([], tenants=tenants, **options) as server:
        assert status(server, TOKEN, "/v1/sessions/chat") == 404
        with connect(server.url, token=NEW_TOKEN) as pool:
            assert [session.key for session in pool.sessions(asleep=True)] == ["chat"]
            other = pool.lease("other")
            assert evaluate(other, "x, open('notes.txt').read()") == ("other", "other")
            other.close()
            assert pool.get("other") is None

        reload(server, [TOKEN], acme=[NEW_TOKEN])  # a plain token again has its own back
        assert status(server, TOKEN, "/v1/sessions/chat") == 200
        assert status(server, NEW_TOKEN, "/v1/sessions/chat") == 404


def test_key_that_two_adopted_tokens_used_gives_one_session_after_the_other(make_server):
    server = make_server(warm=0)
    for token in (TOKEN, OTHER_TOKEN):
        with connect(server.url, token=token) as pool:
            pool.lease("chat").files.write("whose", token)
    reload(server, acme=[TOKEN, OTHER_TOKEN])
    with connect(server.url, token=TOKEN) as pool:
        found = set()
        while session := pool.get("chat"):
            found.add(session.files.read("whose").decode())
            session.close()
    assert found == {TOKEN, OTHER_TOKEN}


def test_adopted_session_that_is_awake_comes_under_the_tenants_quotas_at_once(make_server):
    server = make_server(warm=0, lease_timeout=0)

    def adopt(**quotas):
        server.call(lambda: server.service.reload((), {"acme": {"tokens": [TOKEN], **quotas}}))

    with connect(server.url, token=TOKEN) as pool:
        chat = pool.lease("chat")
        adopt(max_sessions=1, max_timeout=0.2)
        assert pool.stats().leased == 1
        assert chat.exec("sleep 20").status == "timeout"
        with pytest.raises(PoolBusy, match="tenant 'acme'"):
            chat.fork()
        adopt(max_sessions=2)
        fork = chat.fork()
        assert len(pool.sessions()) == 2
        fork.close()
        chat.close()
    [usage] = server.http.get("/v1/pool").json()["usage"]
    assert (usage["leased"], usage["reserved_memory"]) == (0, 0)


def test_adopted_e2b_sandboxes_stay_as_they_were_running_or_paused(make_server):
    http = (server := make_server(warm=0)).http

    def run(id, code):
        reply = http.post("/execute", json={"code": code}, headers={"E2b-Sandbox-Id": id})
        return reply.raise_for_status().text

    running, paused = (http.post("/sandboxes", json={}).json()["sandboxID"] for _ in range(2))
    run(paused, "x = 6")
    http.post(f"/sandboxes/{paused}/pause").raise_for_status()
    before = http.get("/v2/sandboxes").json()
    reload(server, acme=[TOKEN], globex=[OTHER_TOKEN])
    assert http.get("/v2/sandboxes").json() == before
    assert status(server, OTHER_TOKEN, f"/sandboxes/{paused}") == 404
    http.post(f"/sandboxes/{paused}/connect").raise_for_status()
    assert '"42"' in run(running, "6 * 7") and '"42"' in run(paused, "x * 7")


def test_e2b_access_token_needs_more_than_the_settings_and_still_hears_of_an_end(make_server):
    """The second service has the same token, as has anyone who reads the settings."""

    def health(server, id, token):
        with server.client() as http:
            return http.get("/health", headers={"E2b-Sandbox-Id": id, "X-Access-Token": token})

    first, second = make_server(warm=0), make_server(warm=0)
    made = first.http.post("/sandboxes", json={}).json()
    id, token = made["sandboxID"], made["envdAccessToken"]
    assert health(first, id, token).status_code == 204
    gone = health(second, id, token)  # as after a restart with no store
    second.http.post(
        "/v1/sessions",
        json={"key": id, "metadata": first.http.get(f"/v1/sessions/{id}").json()["metadata"]},
    )
    copied = second.http.get(f"/sandboxes/{id}").json()["envdAccessToken"]
    assert health(first, id, copied).status_code == 401
    first.http.delete(f"/sandboxes/{id}")
    ended = health(first, id, token)
    assert (gone.status_code, gone.text) == (ended.status_code, ended.text)


def test_adopted_session_that_has_expired_says_so(make_server):
    server = make_server(tokens=[TOKEN], warm=0)
    with connect(server.url, token=TOKEN) as pool:
        pool.lease("chat").run("x = 1")
        reload(server, acme=[TOKEN])

        async def expire():
            (await server.service.tenants.get("acme").get("chat")).end("idle")

        server.call(expire)
        assert "without use" in pool.lease("chat").run("1").notice


def test_adoption_that_the_store_cannot_record_keeps_the_old_tokens(
    make_server, tmp_path, monkeypatch
):
    async def fail(*_, **__):
        raise StoreError("The disk is full.")

    server = make_server(tokens=[TOKEN], store=tmp_path / "store", warm=0)
    monkeypatch.setattr(Store, "share", fail)
    with pytest.raises(StoreError):
        reload(server, acme=[NEW_TOKEN])
    assert (status(server, TOKEN), status(server, NEW_TOKEN)) == (200, 401)
    reload(server, acme=[hashed(NEW_TOKEN)])
    assert status(server, NEW_TOKEN) == 503
    monkeypatch.undo()
    assert status(server, NEW_TOKEN) == 200


@pytest.mark.parametrize(
    ("tokens", "tenants", "cause"),
    [
        ([hashed(TOKEN)], {}, "a hash needs a tenant"),
        ([], {"a/b": {"tokens": [TOKEN]}}, "must be a name"),
        ([], {"a": {}}, "tenants.a: tokens must be a list"),
        ([], {"a": {"tokens": TOKEN}}, "tokens must be a list"),
        ([], {"a": {"tokens": ["sha256:abc"]}}, "64 hex digits"),
        ([], {"a": {"tokens": [TOKEN], "memory": "2g"}}, "'memory' is not one of"),
        ([], {"a": {"tokens": [TOKEN], "max_sessions": 0}}, "tenants.a: max_sessions"),
        ([], {"a": {"tokens": [TOKEN], "max_timeout": "long"}}, "tenants.a: max_timeout"),
        ([], {"a": {"tokens": [TOKEN], "profiles": ["huge"]}}, "no profile 'huge'"),
        ([], {"a": {"tokens": [TOKEN], "operator": "no"}}, "true or false"),
        ([TOKEN], {"a": {"tokens": [hashed(TOKEN)]}}, "token and tenants.a have the same"),
        ([], {name: {"tokens": [OTHER_TOKEN]} for name in "ab"}, "tenants.a and tenants.b"),
    ],
)
def test_bad_tenant_is_refused_and_no_token_is_repeated(tokens, tenants, cause):
    with pytest.raises(ValueError, match=cause) as refused:
        Service(LocalPool(), tokens, tenants=tenants)
    assert "token-of" not in str(refused.value)
