"""Bad settings, and what the statuses mean that the test cluster cannot stage."""

import asyncio
import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from kernelpool import BackendError, Limits, Pool
from kernelpool.backends import create_backend
from kernelpool.backends.kubernetes import restrictions
from kernelpool.backends.kubernetes.api import Api
from kernelpool.backends.kubernetes.credentials import load_credentials
from kernelpool.backends.kubernetes.status import Status
from kernelpool.backends.kubernetes.watch import Watch
from kernelpool.spec import Spec
from kernelpool.tasks import settled


@pytest.fixture(autouse=True)
def kubeconfig(tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    return tmp_path / "config"


def config(port, token="secret-token"):
    context = {"cluster": "c", "user": "u", "namespace": "mine"}
    return json.dumps(
        {
            "current-context": "c",
            "contexts": [{"name": "c", "context": context}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
            "users": [{"name": "u", "user": {"token": token}}],
        },
        indent=1,
    )


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"image": None}, BackendError, "--push"),
        ({}, BackendError, "No cluster is configured"),
        ({"namespace": "../x"}, ValueError, "namespace="),
        ({"node_selector": {"gpu": True}}, ValueError, "as text"),
        ({"pull_secrets": "login"}, ValueError, "list of names"),
        ({"backend": "docker", "namespace": "x"}, ValueError, "only for a cluster"),
    ],
)
def test_bad_setting_names_its_fix(options, error, words):
    with pytest.raises(error, match=words):
        Pool(**{"backend": "kubernetes", "image": "x"} | options)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text.encode(), "Cannot reach"),
        (lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"), "Cannot reach"),
        (lambda text: b"", "Cannot use"),
        (lambda text: b"\xff\x00\xfe", "Cannot use"),
        (lambda text: b"users:\n- token: secret-token: [", "line 2 is not YAML"),
    ],
)
def test_unusable_kubeconfig_is_one_line_with_no_secret(kubeconfig, spoil, words):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        kubeconfig.write_bytes(spoil(config(closed.getsockname()[1])))
        with pytest.raises(BackendError, match=words) as caught:
            Pool(backend="kubernetes", image="x")
    assert "\n" not in str(caught.value)
    assert "secret-token" not in str(caught.value)


async def test_expired_token_is_loaded_again(kubeconfig):
    seen = []

    class Server(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path.partition("?")[0], self.headers["Authorization"]))
            kubeconfig.write_text(config(server.server_port, "new"))
            self.send_response(200 if seen[-1][1] == "Bearer new" else 401)
            self.end_headers()
            self.wfile.write(b"{}")

    with HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kubeconfig.write_text(config(server.server_port, "old"))
        backend = create_backend("kubernetes")
        try:
            assert await backend.sweep() == []
        finally:
            await backend.close()
            server.shutdown()
    assert seen == [("/api/v1/namespaces/mine/pods", f"Bearer {t}") for t in ("old", "new")]


def pod(state, **status):
    containers = [{"name": "sidecar", "state": {}}, {"name": "sandbox", "state": state}]
    return {"metadata": {}, "status": {"containerStatuses": containers, **status}}


@pytest.mark.parametrize(
    ("later", "words"),
    [
        (
            pod({}, phase="Failed", reason="Evicted", message="The node was low on memory."),
            "its pod was evicted: The node was low on memory",
        ),
        (pod({"running": {"at": 1}}, conditions=[{"type": "Ready", "status": "False"}]), "node"),
        (pod({"terminated": {"exitCode": 137, "reason": "Error"}}), "its node killed it"),
    ],
)
async def test_ending_gives_the_clusters_reason(later, words):
    status = Status()
    status.update(pod({"running": {"at": 1}}, conditions=[{"type": "Ready", "status": "True"}]))
    assert not status.over
    status.update(later)
    assert status.over
    assert words in status.ending("").reason
    assert not status.ending("").oom


@contextlib.asynccontextmanager
async def watched_pod(kubeconfig, answer):
    async with RawTestServer(answer) as server:
        kubeconfig.write_text(config(server.port))
        api = Api(await load_credentials(), None)
        watch = Watch(api, "kernelpool")
        status = watch.pods["p"] = Status()
        await watch.catch_up()
        following = asyncio.ensure_future(watch.run())
        yield watch, status, following
        following.cancel()
        await api.close()


async def test_watch_goes_on_where_it_ended_and_a_cut_one_fails_no_start(kubeconfig):
    asked = []

    async def answer(request):
        asked.append(request.query.get("resourceVersion", "list"))
        if "watch" not in request.query:
            started = pod({"running": {"at": 1}}) | {"metadata": {"name": "p"}}
            items = [started] if len(asked) > 1 else []
            return web.json_response({"metadata": {"resourceVersion": "1"}, "items": items})
        response = web.StreamResponse()
        await response.prepare(request)
        bookmark = {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "2"}}}
        await response.write(json.dumps(bookmark).encode() + b"\n")
        if asked[-1] == "2":
            request.transport.abort()  # as a balancer does
        return response

    async with watched_pod(kubeconfig, answer) as (watch, status, _):
        await status.until(lambda: status.running or watch.failure, 60)
    assert (status.running, watch.failure) == (True, None)
    assert asked[:4] == ["list", "1", "2", "list"]


@pytest.mark.parametrize("turns", range(8))
async def test_watch_that_is_cancelled_as_news_comes_ends(kubeconfig, turns):
    # Closing a pool deletes its pods and then cancels the watch, which is told of just that.
    watching = asyncio.get_running_loop().create_future()

    async def answer(request):
        if "watch" not in request.query:
            return web.json_response({"metadata": {"resourceVersion": "1"}})
        await (response := web.StreamResponse()).prepare(request)
        await response.write(news)
        watching.set_result(response)
        await asyncio.Event().wait()
        return response

    gone = {"type": "DELETED", "object": {"metadata": {"name": "p", "resourceVersion": "2"}}}
    news = json.dumps(gone).encode() + b"\n"
    async with watched_pod(kubeconfig, answer) as (_, status, following):
        await status.until(lambda: status.deleted, 60)
        await (await watching).write(news)
        for _ in range(turns):
            await asyncio.sleep(0)
        following.cancel()
        ended = await settled(following, 10)
    assert ended


@pytest.mark.parametrize("other", ["network", "seccomp"])
def test_both_network_restrictions_cannot_be_waived(other):
    spec = Spec(("python",), Limits(), waive=frozenset({other, "network-policy"}))
    restrictions.require({other: "it is off"}, spec)
    restrictions.require({"network-policy": "it is off"}, spec)
    with pytest.raises(BackendError, match="would have a network"):
        restrictions.require({other: "it is off", "network-policy": "it is off"}, spec)
