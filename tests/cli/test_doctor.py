"""`kernelpool doctor`, on a real engine. Some tests alter what the engine says of itself."""

import json
import platform
import re

import pytest

import kernelpool
from kernelpool.backends.docker.api import Api
from support.daemons import Daemon
from support.needs import need_root


@pytest.fixture
def doctor(cli):
    """Gives the exit code, the state and detail of each check, and the facts."""

    def run(*flags):
        code, out, err = cli("doctor", "--json", *flags)
        assert out, err
        report = json.loads(out)
        assert report["ok"] == (code == 0)
        checks = {each["name"]: f"{each['state']}: {each['detail']}" for each in report["checks"]}
        return code, checks, report["facts"]

    return run


@pytest.fixture
def alter_info(monkeypatch):
    changes, get = {}, Api.get

    async def altered(api, path):
        found = await get(api, path)
        return found | changes if path == "/info" else found

    monkeypatch.setattr(Api, "get", altered)
    return changes.update


def test_working_host_runs_a_cell_and_the_report_holds_no_secret(cli, own_daemon):
    code, out, _ = cli("doctor", "--env", "TOKEN=hunter2")
    assert code == 0, out
    assert re.findall(r"^ok +(\w+)", out, re.M) == ["engine", "restrictions", "image", "sandbox"]
    facts = dict(re.findall(r"^(\S.*?)  +(.*)", out.partition("bug report")[2], re.M))
    assert facts["kernelpool"] == kernelpool.__version__
    assert facts["engine"] == f"Docker {own_daemon.client.version()['Version']}"
    assert facts["address"] == own_daemon.url
    assert facts["sandbox's python"] == f"{platform.python_version()} {platform.machine()}"
    assert re.fullmatch("on|off: .+", facts["snapshot"])
    assert facts["settings given"] == "env"
    assert "hunter2" not in out


def test_stopped_engine_fails_with_the_fix_and_still_gives_facts(doctor, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    code, checks, facts = doctor()
    assert code == 1
    assert re.match(r"failed: Docker is not running at .*none.sock.*Start or", checks["engine"])
    assert checks["sandbox"].startswith("skipped")
    assert facts["python"].endswith(platform.python_version())


def test_missing_image_is_a_warning_and_is_neither_built_nor_pulled(doctor, monkeypatch):
    with Daemon() as empty:
        empty.use(monkeypatch)
        for flags, step in ([], "kernelpool image build"), (["--image=a:1"], "docker pull a:1"):
            code, checks, _ = doctor(*flags)
            assert code == 0
            assert re.match(f"warning: .*`{step}`", checks["image"])
            assert checks["sandbox"].startswith("skipped")
        assert empty.client.images() == []


def test_every_problem_is_told_in_one_run(doctor, own_daemon, alter_info):
    alter_info(PidsLimit=False, MemTotal=2**29)
    code, checks, facts = doctor("--image", "a?b")
    assert code == 1
    assert re.match(r"failed: .*processes.*enable the pids cgroup", checks["restrictions"])
    assert re.match(r"warning: .*1 GiB.*only 512 MiB", checks["memory"])
    assert re.match(r"failed: .*not the name of an image", checks["image"])
    assert "cgroup" in facts


def test_waiver_and_image_of_another_platform_are_warnings(doctor, own_daemon, alter_info):
    alter_info(PidsLimit=False, Architecture="s390x")
    code, checks, _ = doctor("--waive", "processes", "--image", own_daemon.image)
    assert code == 0, checks
    assert checks["restrictions"] == "warning: Waived: processes."
    assert re.match(r"warning: .*emulation.*--platform linux/s390x", checks["log"])


def test_sandbox_that_cannot_start_fails_with_the_cause(doctor, own_daemon):
    own_daemon.client.import_image_from_data(bytes(1024), "empty")
    code, checks, _ = doctor("--image", "empty")
    assert code == 1
    assert re.match(r"failed: The image empty has no `python`", checks["sandbox"])


def test_embedded_backend(cli, doctor, monkeypatch, tmp_path):
    need_root()
    assert cli("image", "build", "--backend", "oci").code == 0
    code, checks, facts = doctor("--backend", "oci")
    assert (code, checks["sandbox"][:2]) == (0, "ok"), checks
    assert facts["engine"].startswith("embedded")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "`kernelpool image build --backend oci`" in doctor("--backend", "oci")[1]["image"]
