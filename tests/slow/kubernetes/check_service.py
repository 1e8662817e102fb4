"""deploy/kubernetes as it is shipped, with only the images, the bucket and the sizes changed."""

import asyncio
import json
import shutil
import time

import pytest
import yaml
from slow.kubernetes.cluster import FOLDER, HERE, MANIFESTS, get, kubectl, objects
from slow.kubernetes.images import SANDBOX, SERVICE

from kernelpool import connect
from support import s3
from support.cells import evaluate
from support.counting import Crowd
from support.waiting import eventually

TOKEN = "a-token-for-the-test-cluster-only"
STORE = s3.new_store()
REPLICAS = "--selector=app.kubernetes.io/name=kernelpool"

pytestmark = pytest.mark.timeout(1200)


def there(*arguments, **options):
    return kubectl(*arguments, namespace="kernelpool", **options)


def deploy(folder, store, earlier=False):
    shutil.copytree(MANIFESTS, folder / "base")
    settings = {"IMAGE": SANDBOX, "STORE": store, "PRELOAD": "none", "WARM": 1}
    overlay = {
        "resources": ["base"],
        "images": [
            {"name": "registry.example.com/kernelpool-service", "newTag": "test"}
            | {"newName": SERVICE.removesuffix(":test")}
        ],
        "configMapGenerator": [
            {"name": "kernelpool", "namespace": "kernelpool", "behavior": "merge"}
            | {"literals": [f"KERNELPOOL_{name}={value}" for name, value in settings.items()]}
        ],
        "replicas": [{"name": "kernelpool", "count": 1 if earlier else 2}],
    }
    if earlier:
        shutil.copy(HERE / "config/statefulset.yaml", folder / "base/service.yaml")
    (folder / "kustomization.yaml").write_text(json.dumps(overlay))
    kubectl("apply", "-k", folder, namespace=None)


def store_a_conversation_in_the_statefulset(folder):
    # This cluster has no provisioner, so the claim gets a folder.
    (disk := FOLDER / "disk").mkdir(exist_ok=True)
    shutil.chown(disk, 10002, 10002)
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}}
    spec = {"capacity": {"storage": "12Gi"}, "accessModes": ["ReadWriteOnce"]}
    there("apply", "-f", "-", send=volume | {"spec": spec | {"hostPath": {"path": str(disk)}}})
    deploy(folder, "/data/store", earlier=True)
    there("create", "secret", "generic", "kernelpool", f"--from-literal=token={TOKEN}")
    there("wait", "--for=create", "pod/kernelpool-0", "--timeout=60s")
    there("wait", "--for=condition=Ready", "pod/kernelpool-0", "--timeout=240s")
    address = get("pod", "kernelpool-0", namespace="kernelpool")["status"]["podIP"]
    with connect(f"http://{address}:8000", token=TOKEN) as pool:
        evaluate(pool.lease("old"), "import pandas as pd; df = pd.DataFrame({'a': [1, 2]})")


def upgrade(folder, minio):
    """The steps of docs/guides/kubernetes.md."""
    variables = (f"--from-literal={n}={value}" for n, value in s3.environ(minio.address).items())
    there("create", "secret", "generic", "kernelpool-s3", *variables)
    there("delete", "statefulset/kernelpool", "service/kernelpool", "--cascade=foreground")
    pod = yaml.safe_load((MANIFESTS / "copy-store.yaml").read_text())
    (container,) = pod["spec"]["containers"]
    container["image"], container["command"][-1] = SERVICE, STORE
    there("apply", "-f", "-", send=pod)
    there("wait", "--for=jsonpath={.status.phase}=Succeeded", "pod/copy-store", "--timeout=120s")
    assert "Copied 1 session" in there("logs", "copy-store")
    there("delete", "pod/copy-store")
    deploy(folder, STORE)
    there("rollout", "status", "deployment/kernelpool", "--timeout=400s")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Of the Service, once the StatefulSet has been upgraded."""
    with s3.Minio(tmp_path_factory.mktemp("minio"), "10.200.0.1") as minio:
        try:
            store_a_conversation_in_the_statefulset(tmp_path_factory.mktemp("earlier"))
            upgrade(tmp_path_factory.mktemp("current"), minio)
            service = get("service", "kernelpool", namespace="kernelpool")
            yield f"http://{service['spec']['clusterIP']}:8000"
        finally:
            print(there("logs", REPLICAS, "--tail=50", check=False), there("events"))
            there("delete", "deployment,statefulset", "--all", "--cascade=foreground")
    assert not [name for name in objects() if name.startswith("pod/")]


def test_conversation_of_the_statefulset_goes_on_in_the_deployment(url):
    with connect(url, token=TOKEN) as pool:
        result = pool.lease("old").run("int(df.a.sum())")
    assert (result.value, result.state, result.notice) == ("3", "restored", None)


async def test_rolling_update_under_load_fails_no_call_and_loses_nothing(url):
    def roll():
        earlier = set(there("get", "pods", REPLICAS, "-o", "name").split())
        there("rollout", "restart", "deployment/kernelpool")
        there("rollout", "status", "deployment/kernelpool", "--timeout=600s")
        eventually(lambda: not earlier & set(there("get", "pods", "-o", "name").split()), 200)

    async with Crowd(url, TOKEN, clients=8, pause=0.5, patience=None).talking() as crowd:
        began = time.monotonic()
        await asyncio.to_thread(roll)
        await crowd.until_all_count_after(time.monotonic())
    counts = crowd.check()
    cells = (cell for client in crowd.clients for cell in client.cells)
    print(dict(counts), "longest wait:", max(cell.answered_at - cell.sent_at for cell in cells))
    assert (crowd.failures(0), crowd.notices(began), counts["went back"]) == ([], [], 0)
    assert counts["moves"] >= len(crowd.clients)


def test_budget_lets_one_replica_be_evicted_and_not_two(url):
    def evict(name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/kernelpool/pods/{name}/eviction"
        return "Success" in there("create", "--raw", path, "-f", "-", send=eviction, check=False)

    there("wait", "--for=jsonpath={.status.disruptionsAllowed}=1", "pdb/kernelpool")
    pods = get("pods", REPLICAS, namespace="kernelpool")["items"]
    assert [evict(pod["metadata"]["name"]) for pod in pods] == [True, False]


def test_example_of_autoscaling_is_valid(url):
    said = there("apply", "--dry-run=server", "-f", MANIFESTS / "autoscaling.yaml")
    assert "kernelpool created" in said


@pytest.mark.parametrize("right", ["get secrets", "get pods --subresource=log", "patch pods"])
def test_service_has_no_further_rights(right):
    user = "--as=system:serviceaccount:kernelpool:kernelpool"
    assert kubectl("auth", "can-i", "create", "pods", user).strip() == "yes"
    assert there("auth", "can-i", "create", "pods", user, check=False).strip() == "no"
    assert kubectl("auth", "can-i", *right.split(), user, check=False).strip() == "no"
