"""deploy/compose, built and run as it is, with no registry."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tarfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from kernelpool import connect
from kernelpool.backends import docker
from kernelpool.image import ensure_image, hostbase
from support import containers
from support.cells import evaluate
from support.needs import need_host_base, need_program
from support.server import TOKEN
from support.waiting import eventually

ROOT = Path(__file__).parents[2]
ENGINE_SOCKET = os.environ.get("DOCKER_HOST", "/var/run/docker.sock").removeprefix("unix://")


def output(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


@pytest.fixture
def checkout(tmp_path):
    """A copy of the checkout, with the wheels that let the image build with no network."""
    for name in ("pool", "kernel_image", "seccomp", "deploy"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".dockerignore"):
        shutil.copy(ROOT / name, tmp_path)
    pip = (sys.executable, "-m", "pip", "download", "--dest=wheels")
    output(*pip, ".[server]", "hatchling", cwd=tmp_path)
    return tmp_path


@pytest.fixture
def base(tmp_path):
    """This machine's Python and pip, in place of the registry's image."""
    need_host_base()
    archive, name = tmp_path / "base.tar", f"kernelpool-test-{secrets.token_hex(4)}"
    hostbase.write(archive)
    with tarfile.open(archive, "a") as tar:
        tar.add(find_spec("pip").submodule_search_locations[0], "opt/pip/pip")
    with docker.connect() as client:
        client.import_image_from_file(str(archive), name, changes=["ENV PYTHONPATH=/opt/pip"])
        yield name
        client.remove_image(name)


@pytest.fixture
def compose(checkout, base):
    with docker.connect() as client:
        image = ensure_image(client)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = os.environ | {
        "SERVICE_BASE": base,
        "SERVICE_PORT": str(port),
        "PIP_NO_INDEX": "1",
        "DOCKER_SOCKET": ENGINE_SOCKET,
        "DOCKER_GID": str(os.stat(ENGINE_SOCKET).st_gid),
        "KERNELPOOL_TOKEN": TOKEN,
        "KERNELPOOL_IMAGE": image,
        "KERNELPOOL_WARM": "0",
        "KERNELPOOL_PRELOAD": "none",
        "COMPOSE_HTTP_TIMEOUT": "300",
    }
    has_plugin = not subprocess.run(
        ["docker", "compose", "version"], capture_output=True
    ).returncode
    program = ["docker", "compose"] if has_plugin else [need_program("docker-compose")]
    program += ["-p", f"test{secrets.token_hex(4)}", "-f", "deploy/compose/compose.yaml"]

    def run(*arguments):
        return output(*program, *arguments, cwd=checkout, env=env)

    run.url = f"http://127.0.0.1:{port}"
    yield run
    print(run("logs"))
    run("down", "--volumes", "--rmi=local")


@pytest.mark.timeout(900)
def test_service_runs_cells_beside_itself_and_keeps_sessions_across_a_restart(compose):
    def wait_for_start(number):
        eventually(lambda: compose("logs").count("Serving on") == number, 300)

    compose("up", "--build", "--detach")
    wait_for_start(1)
    with docker.connect() as client, connect(compose.url, token=TOKEN) as pool:
        service = compose("ps", "-q")
        check = client.inspect_container(service)["Config"]["Healthcheck"]["Test"][1:]
        compose("exec", "-T", "kernelpool", *check)
        assert client.port(service, 8000)[0]["HostIp"] == "127.0.0.1"

        session = pool.lease("chat")
        session.files.write("note", "kept")
        assert not evaluate(session, "import os; x = 42; os.path.exists('/var/run/docker.sock')")
        sandbox = session.sandbox_id
        assert containers.exists(sandbox)

        compose("stop")
        assert client.inspect_container(service)["State"]["ExitCode"] == 0
        assert not containers.exists(sandbox)
        compose("start")
        wait_for_start(2)
        assert evaluate(session, "x, open('note').read()") == (42, "kept")
