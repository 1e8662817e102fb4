"""The test cluster, as its administrator sees it."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

from contract.targets.kubernetes import OPTIONS

from support.waiting import eventually

HERE = Path(__file__).parent
MANIFESTS = HERE.parents[2] / "deploy/kubernetes"
FOLDER = Path(os.environ.get("CLUSTER", "/nonexistent"))
NAMESPACE = OPTIONS["namespace"]


def kubectl(*arguments, send=None, check=True, namespace=NAMESPACE):
    command = ["kubectl", f"--kubeconfig={FOLDER}/admin.kubeconfig", f"--cache-dir={FOLDER}/cache"]
    command += ["-n", namespace] if namespace else []
    text = None if send is None else json.dumps(send)
    done = subprocess.run([*command, *arguments], input=text, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done.stdout


def get(*arguments, **options):
    return json.loads(kubectl("get", *arguments, "-o", "json", **options))


def owner_of(session):
    return get("pod", session.sandbox_id)["metadata"]["labels"]["kernelpool"]


def objects(selector="kernelpool"):
    return kubectl("get", "pods,jobs", "-l", selector, "-o", "name").split()


def ctr(*arguments):
    command = ["ctr", "-a", FOLDER / "containerd.sock", "-n", "k8s.io", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _pid(part):
    return int((FOLDER / f"{part}.pid").read_text())


@contextlib.contextmanager
def killed(part):
    pid = _pid(part)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not Path(f"/proc/{pid}").exists())
    try:
        yield
    finally:
        subprocess.run([HERE / "start", part], check=True)


@contextlib.contextmanager
def frozen(part):
    os.kill(_pid(part), signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(_pid(part), signal.SIGCONT)
