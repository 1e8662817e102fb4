import json
import secrets
import subprocess
import sys
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from slow.kubernetes.cluster import FOLDER, MANIFESTS, get, killed, kubectl

from kernelpool import BackendError, Limits
from kernelpool.backends import create_backend
from kernelpool.backends.kubernetes import bootstrap
from support.cells import evaluate, in_thread


def test_namespace_enforces_restricted_and_the_pod_is_admitted(session):
    bare = ("run", "bare", "--image=127.0.0.1:5000/pause:test", "--dry-run=server")
    with pytest.raises(AssertionError, match='violates PodSecurity "restricted'):
        kubectl(*bare)
    assert get("pod", session.sandbox_id)["status"]["phase"] == "Running"


def test_cell_finds_nothing_of_the_cluster(session):
    assert not evaluate(session, "import os; os.path.exists('/var/run/secrets')")
    assert "KUBERNETES" not in session.run("!cat /proc/*/environ\nprint(os.environ)").stdout
    assert "no network" in session.run("import socket; socket.socket()").notice


def test_code_and_output_reach_no_log(pool):
    word = secrets.token_hex(16)
    with pool.lease() as session:
        pod = get("pod", session.sandbox_id)
        log = pod["spec"]["containers"][0]["terminationMessagePath"]
        assert session.run(f"import os; print({word!r}); os.write(2, b'{word}')").stderr == word
        for path in (log, "/dev/termination-log", "/proc/1/fd/1", "/proc/1/fd/2"):
            assert session.run(f"open({path!r}, 'w').write({word!r})").status == "error"
        search = ["grep", "-rlF", "-D", "skip"]
        places = ["/var/log", "/var/lib/kubelet", FOLDER / "etcd", *FOLDER.glob("*.log")]

        def found(text):
            return subprocess.run([*search, text, *places], capture_output=True).stdout

        assert found(session.sandbox_id)
        assert not found(word)
        assert kubectl("logs", session.sandbox_id) == ""


def test_cell_that_kills_every_process_keeps_its_files(session):
    result = session.run("import os; open('a', 'w').close(); os.kill(-1, 9); os.kill(0, 9)")
    assert (result.status, result.workspace) == ("crashed", "kept")


def test_full_workspace_stays_within_what_the_kubelet_would_evict_it_for(make_pool):
    session = make_pool(limits=Limits(memory="256m", workspace=2_000_000)).lease()
    assert "No space left" in session.run("open('a', 'wb').write(bytes(2**22))").error.value
    volumes = {v["name"]: v["emptyDir"] for v in get("pod", session.sandbox_id)["spec"]["volumes"]}
    assert evaluate(session, "import os; os.stat('a').st_size") == 2031616
    assert volumes["workspace"]["sizeLimit"] in ("2031616", "1984Ki")


async def test_unconfined_pod_waits_for_as_long_as_the_others_pull_the_image(pool, monkeypatch):
    source = "import signal\ndef left(): print('{\"seconds\": %d}' % signal.alarm(0), flush=True)"
    backend = create_backend("kubernetes")
    try:
        await backend.open(pool._core.spec)
        monkeypatch.setattr(bootstrap, "_source", lambda: source)
        pod = await backend._launch("unconfined", bootstrap.order("left"), pool._core.spec)
        assert await pod.answer() == {"seconds": 0}
        await pod.destroy()
    finally:
        await backend.close()


def test_verify_finds_every_restriction_but_the_waived_one(pool_options):
    flags = [f"--{name}={pool_options[name]}" for name in ("backend", "namespace", "image")]
    flags += ["--waive=noexec", "--memory=256m", "--preload=none", "--json"]
    done = subprocess.run([sys.executable, "-m", "kernelpool", "verify", *flags], stdout=-1)
    report = json.loads(done.stdout)
    others = {f["wall"]: f for f in report["walls"] if f["state"] != "holds"}
    assert [f["state"] for f in others.values()] == ["waived"], others
    assert report["host"]["network policy"] == "enforced"
    assert done.returncode == 0


def test_one_refusal_names_every_missing_restriction(make_pool):
    with pytest.raises(BackendError, match=r"podPidsLimit.*waive=\['noexec', 'processes'\]"):
        make_pool(waive=(), limits=Limits(memory="256m", pids=64))


def test_allow_hosts_works_once_ip_sockets_are_accepted(make_pool, tmp_path):
    (tmp_path / "page").write_text("hello")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        host = f"127.0.0.1:{server.server_port}"
        with pytest.raises(BackendError, match=r"waive=\['network', 'noexec'\]"):
            make_pool(allow_hosts=[host])
        session = make_pool(allow_hosts=[host], waive=["network", "noexec"]).lease()
        in_thread(server.handle_request)
        code = f"import urllib.request as r; r.urlopen('http://{host}/page').read()"
        assert evaluate(session, code) == b"hello"
    assert evaluate(session, "open('/packages/x', 'w').write('x')") == 1


def test_policy_that_is_accepted_but_not_enforced_is_refused(make_pool):
    with killed("policies"):
        subprocess.run(["nft", "flush", "table", "inet", "policies"], check=True)
        assert get("networkpolicy", "sandboxes")
        with pytest.raises(BackendError, match=r"network-policy \(a pod .* reached our listener"):
            make_pool()
        waived = make_pool(waive=["noexec", "network-policy"])
        assert waived.run("import socket; socket.socket()").error.name == "OSError"


def test_policy_that_stops_the_unconfined_pod_too_proves_nothing(make_pool):
    everyone = [{"op": "replace", "path": "/spec/podSelector", "value": {}}]
    kubectl("patch", "networkpolicy", "sandboxes", "--type=json", "-p", json.dumps(everyone))
    try:
        with pytest.raises(BackendError, match="nothing is proven"):
            make_pool()
    finally:
        kubectl("apply", "-f", MANIFESTS / "sandboxes.yaml")
