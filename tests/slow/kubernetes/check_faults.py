import subprocess
import sys
from dataclasses import replace

import pytest
from slow.kubernetes.cluster import (
    NAMESPACE,
    frozen,
    get,
    killed,
    kubectl,
    objects,
    owner_of,
)

from kernelpool import BackendError
from kernelpool.backends import create_backend
from support.cells import evaluate, running
from support.waiting import eventually


def works_again(session):
    def attempt():
        try:
            return session.run("1 + 1").value == "2"
        except BackendError as error:
            print(error)
            return False

    return eventually(attempt, 200)


def test_eviction_is_told_and_the_session_goes_on(session):
    cell, name = running(session), session.sandbox_id
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{NAMESPACE}/pods/{name}/eviction"
    kubectl("create", "--raw", path, "-f", "-", send=eviction)
    result = cell.result(120)
    assert (result.status, result.state) == ("crashed", "lost")
    assert "its pod was evicted" in result.notice
    assert evaluate(session, "1 + 1") == 2


def test_exceeded_quota_is_told_and_the_pool_recovers(pool):
    kubectl("create", "quota", "none", "--hard=pods=0")
    try:
        eventually(lambda: get("quota", "none")["status"].get("used"))
        with pytest.raises(BackendError, match=r"exceeded quota: none.*ResourceQuota"):
            pool.lease()
    finally:
        kubectl("delete", "quota", "none")
    assert works_again(pool)


def test_lost_node_is_told_and_the_session_goes_on(session):
    cell = running(session)
    with frozen("kubelet"):  # its connections stay open, and nothing comes
        result = cell.result(120)
    assert result.status == "crashed"
    assert "its node stopped answering" in result.notice
    assert works_again(session)


def test_restarted_api_server_is_told_and_the_pool_recovers(session):
    cell, first = running(session), session.sandbox_id
    with killed("apiserver"):
        result = cell.result(120)
        assert result.status == "crashed"
        assert "API server" in result.notice
        with pytest.raises(BackendError, match="Cannot reach the cluster's API server"):
            session.run("1")
    assert works_again(session)
    eventually(lambda: f"pod/{first}" not in objects())


def test_pool_goes_on_when_its_job_is_deleted(session):
    cell = running(session)
    kubectl("delete", "jobs", "-l", f"kernelpool={owner_of(session)}")
    assert "its pod was deleted" in cell.result(200).notice
    assert works_again(session)


async def test_oom_that_takes_pid_1_is_an_oom(pool):
    backend = create_backend("kubernetes")
    hog = "rows = []\nwhile True: rows.append(b'x' * 10**7)"
    try:
        await backend.open(replace(pool._core.spec, command=("python", "-c", hog)))
        sandbox = await backend.start()
        assert await sandbox.read() == b""
        ending = await sandbox.destroy()
    finally:
        await backend.close()
    assert (ending.oom, ending.exit_code) == (True, 137)


def test_cluster_removes_what_a_killed_owner_left(pool_options, session):
    options = {name: value for name, value in pool_options.items() if name != "limits"}
    program = (
        f"from kernelpool import Pool; s = Pool(**{options}).lease()\n"
        "print(s.sandbox_id, flush=True); s.run('import time; time.sleep(600)')"
    )
    evaluate(session, "x = 1")
    with subprocess.Popen([sys.executable, "-c", program], stdout=-1, text=True) as owner:
        try:
            name = owner.stdout.readline().strip()
            theirs = f"kernelpool={get('pod', name)['metadata']['labels']['kernelpool']}"
            assert {found.split("/")[0] for found in objects(theirs)} == {"pod", "job.batch"}
        finally:
            owner.kill()
    eventually(lambda: get("pod", name)["status"]["phase"] == "Succeeded")
    kubectl("wait", "--for=delete", "pods,jobs", "-l", theirs, "--timeout=150s")
    # This pool's Job is older, so only its renewal has kept it.
    assert evaluate(session, "x") == 1
