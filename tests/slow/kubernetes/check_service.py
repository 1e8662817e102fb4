"""deploy/kubernetes as it is shipped, with only the images' names and the count changed."""

import json
import shutil

import pytest
from slow.kubernetes.cluster import FOLDER, MANIFESTS, get, kubectl, objects
from slow.kubernetes.images import SANDBOX, SERVICE

from kernelpool import connect
from support.cells import evaluate

TOKEN = "a-token-for-the-test-cluster-only"


def there(*arguments, **options):
    return kubectl(*arguments, namespace="kernelpool", **options)


def client():
    there("wait", "--for=create", "pod/kernelpool-0", "--timeout=60s")
    there("wait", "--for=condition=Ready", "pod/kernelpool-0", "--timeout=240s")
    address = get("pod", "kernelpool-0", namespace="kernelpool")["status"]["podIP"]
    return connect(f"http://{address}:8000", token=TOKEN)


@pytest.fixture
def deployed(tmp_path):
    shutil.copytree(MANIFESTS, tmp_path / "base")
    overlay = {
        "resources": ["base"],
        "images": [
            {"name": "registry.example.com/kernelpool-service", "newTag": "test"}
            | {"newName": SERVICE.removesuffix(":test")}
        ],
        "configMapGenerator": [
            {"name": "kernelpool", "namespace": "kernelpool", "behavior": "merge"}
            | {"literals": [f"KERNELPOOL_IMAGE={SANDBOX}"]}
        ],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(overlay))
    # This cluster has no provisioner, so the claim gets a folder.
    (disk := FOLDER / "disk").mkdir(exist_ok=True)
    shutil.chown(disk, 10002, 10002)
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"}}
    spec = {"capacity": {"storage": "12Gi"}, "accessModes": ["ReadWriteOnce"]}
    there("apply", "-f", "-", send=volume | {"spec": spec | {"hostPath": {"path": str(disk)}}})
    kubectl("apply", "-k", tmp_path, namespace=None)
    there("create", "secret", "generic", "kernelpool", f"--from-literal=token={TOKEN}")
    yield
    print(there("logs", "kernelpool-0", check=False), there("events"))
    there("delete", "statefulset/kernelpool", "secret/kernelpool", "--cascade=foreground")


@pytest.mark.timeout(900)
def test_service_runs_cells_and_keeps_a_conversation_across_a_restart(deployed):
    with client() as pool:
        session = pool.lease("chat")
        evaluate(session, "import pandas as pd; df = pd.DataFrame({'a': [1, 2]})")
        first = f"pod/{session.sandbox_id}"
    assert first in objects()
    there("delete", "pod/kernelpool-0")
    assert first not in objects()
    with client() as pool:
        assert evaluate(pool.lease("chat"), "int(df.a.sum())") == 3


@pytest.mark.parametrize("right", ["get secrets", "get pods --subresource=log", "patch pods"])
def test_service_has_no_further_rights(right):
    user = "--as=system:serviceaccount:kernelpool:kernelpool"
    assert kubectl("auth", "can-i", "create", "pods", user).strip() == "yes"
    assert there("auth", "can-i", "create", "pods", user, check=False).strip() == "no"
    assert kubectl("auth", "can-i", *right.split(), user, check=False).strip() == "no"
