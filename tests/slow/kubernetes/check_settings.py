import socket
import subprocess
from pathlib import Path

import pytest
from slow.kubernetes.cluster import ctr, get, kubectl, objects, owner_of

from kernelpool import BackendError, Limits
from support.cells import evaluate, in_thread
from support.waiting import eventually

# bcrypt, of the password "test"
USERS = "test:$2b$04$uA99Y3ut8/haWChR6gevAOYNbC4GVIebOp9QUX2fBK8I64wQBZNXy\n"


@pytest.fixture
def private_image(tmp_path):
    """The pause image, in a registry that wants a password."""
    (tmp_path / "users").write_text(USERS)
    (tmp_path / "config.yml").write_text(
        "version: 0.1\nhttp: {addr: '127.0.0.1:5001'}\n"
        f"storage: {{filesystem: {{rootdirectory: {tmp_path}}}}}\n"
        f"auth: {{htpasswd: {{realm: test, path: {tmp_path}/users}}}}\n"
    )
    name = "127.0.0.1:5001/private:test"
    with subprocess.Popen(["docker-registry", "serve", tmp_path / "config.yml"]) as registry:
        try:
            with socket.socket() as probe:
                eventually(lambda: probe.connect_ex(("127.0.0.1", 5001)) == 0)
            ctr("images", "push", "--plain-http", "-u=test:test", name, "127.0.0.1:5000/pause:test")
            yield name
        finally:
            registry.kill()


def test_failed_pull_is_told_and_a_pull_secret_fixes_it(make_pool, private_image):
    with pytest.raises(BackendError, match=r"could not pull the image.*pull_secrets"):
        make_pool(image=private_image)
    login = ("--docker-server=127.0.0.1:5001", "--docker-username=test", "--docker-password=test")
    kubectl("create", "secret", "docker-registry", "login", *login)
    # It is pulled now, and the next obstacle is that it holds no Python.
    with pytest.raises(BackendError, match=r"could not run.*not found in \$PATH"):
        make_pool(image=private_image, pull_secrets=["login"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"namespace": "default"}, "cannot list.*bind the Role"),
        ({"runtime": "absent"}, "kubectl get runtimeclass"),
        ({"node_selector": {"pool": "absent"}}, "No node can take.*node_selector"),
        ({"node_selector": {"not a label": "x"}}, "nodeSelector: Invalid value"),
    ],
)
def test_bad_setting_is_told_and_leaves_nothing(make_pool, options, words):
    before = set(objects())
    with pytest.raises(BackendError, match=words):
        make_pool(**options)
    assert set(objects()) <= before


def test_runtime_class_and_node_selector_are_used(make_pool):
    kind = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "other"}
    kubectl("apply", "-f", "-", send=kind | {"metadata": {"name": "other"}})
    session = make_pool(runtime="other", node_selector={"pool": "sandboxes"}).lease()
    pod = get("pod", session.sandbox_id)
    container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    assert Path("/run/other-runtime/k8s.io", container).exists()
    assert pod["spec"]["nodeSelector"] == {"pool": "sandboxes"}


@pytest.mark.timeout(600)
def test_thirty_pods_at_once_and_none_after_closing(make_pool):
    pool = make_pool(limits=Limits(memory="256m", cpus=0.5), lease_timeout=500)
    sessions = [lease.result() for lease in [in_thread(pool.lease) for _ in range(30)]]
    owned = f"kernelpool={owner_of(sessions[0])}"
    running = get("pods", "-l", owned, "--field-selector=status.phase=Running")["items"]
    assert {pod["metadata"]["name"] for pod in running} >= {s.sandbox_id for s in sessions}
    for number, session in enumerate(sessions):
        evaluate(session, f"x = {number}")
    cells = [in_thread(evaluate, session, "x") for session in sessions]
    assert [cell.result() for cell in cells] == list(range(30))
    pool.close()
    assert objects(owned) == []
