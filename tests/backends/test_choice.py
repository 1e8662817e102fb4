"""backend="auto": what it takes, what it says, and what it never passes over."""

from __future__ import annotations

import json
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelpool.backends import choice, create_backend
from kernelpool.backends.docker import endpoint
from kernelpool.backends.link import Link
from kernelpool.backends.oci import OciBackend, runtime
from kernelpool.errors import BackendError
from support.daemons import Podman
from support.needs import need_root

ENSURE_ENGINE = Path(__file__).parents[2] / "scripts/ensure-engine"


@pytest.fixture(autouse=True)
def _bare_machine(monkeypatch, tmp_path):
    """Each usual socket is a path in tmp_path, where nothing listens."""
    for name in list(os.environ):
        if name.startswith(("DOCKER_", "CONTAINER_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    monkeypatch.setattr(endpoint, "_DEFAULT_SOCKET", str(tmp_path / "docker.sock"))
    monkeypatch.setattr(endpoint, "_PODMAN_SOCKET", str(tmp_path / "podman.sock"))
    monkeypatch.setattr(choice, "_told", set())


def test_with_no_engine_it_takes_the_embedded_backend_and_says_so_once(make_pool, capsys, caplog):
    need_root()
    caplog.set_level(logging.INFO, "kernelpool")
    pools = [make_pool(warm=0), make_pool(warm=0)]
    assert [pool.stats().backend for pool in pools] == ["oci", "oci"]
    line = "Neither Docker nor Podman is running. Using the embedded backend, with runc."
    assert capsys.readouterr().err.count(f"kernelpool: {line}\n") == 1
    assert caplog.messages.count(line) == 2


async def test_socket_that_a_stopped_engine_left_counts_as_no_engine(tmp_path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(tmp_path / "docker.sock"))
    assert isinstance(await create_backend("auto").find(), OciBackend)


async def test_podman_comes_before_the_embedded_backend(tmp_path, capsys):
    with Podman() as podman:
        (tmp_path / "podman.sock").symlink_to(podman.url.removeprefix("unix://"))
        found = await create_backend("auto").find()
        assert (await found.reach()).product == "Podman"
    assert "Docker is not running. Using Podman at" in capsys.readouterr().err


async def test_first_choice_is_told_only_to_the_log_unless_the_command_line_asks(
    tmp_path, capsys, monkeypatch
):
    with Podman() as podman:
        (tmp_path / "docker.sock").symlink_to(podman.url.removeprefix("unix://"))
        await create_backend("auto").find()
        assert capsys.readouterr().err == ""
        monkeypatch.setattr(choice, "_tell_always", False)
        choice.tell_every_choice()
        await create_backend("auto").find()
    assert capsys.readouterr().err.startswith("kernelpool: Using Podman at")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("DOCKER_HOST", "unix://{}/named.sock", "Docker is not running at .*named.sock"),
        ("DOCKER_HOST", "unix://{}/docker.sock", "not running at .*DOCKER_HOST.*BACKEND=oci"),
        ("DOCKER_CONTEXT", "gone", "context 'gone' does not exist"),
        ("CONTAINER_HOST", "unix://{}/named.sock", "Podman's service is not running .*named"),
        ("CONTAINER_HOST", "ssh://me@build.invalid", "CONTAINER_HOST. cannot be used"),
    ],
)
async def test_engine_that_the_user_named_is_never_passed_over(
    monkeypatch, tmp_path, name, value, words
):
    monkeypatch.setenv(name, value.format(tmp_path))
    with pytest.raises(BackendError, match=words):
        await create_backend("auto").find()


async def test_engine_that_refuses_permission_is_never_passed_over(monkeypatch):
    # Root is refused nothing. The cgroup v2 lane has a real user meet this.
    async def refuse(path):
        raise PermissionError

    monkeypatch.setattr(Link, "to_path", refuse)
    with pytest.raises(BackendError, match=r"No permission.*docker group.*backend='oci'"):
        await create_backend("auto").find()


def test_with_nothing_usable_one_error_names_every_fix(make_pool, monkeypatch):
    monkeypatch.setattr(runtime, "locate", lambda name: None)
    with pytest.raises(BackendError, match=r"Start or install Docker.*Podman.*apt install runc"):
        make_pool()
    with pytest.raises(BackendError, match="needs runc, crun or runsc: sudo apt install runc"):
        make_pool(backend="oci")


async def test_podman_by_name_is_never_another_engine():
    with pytest.raises(BackendError, match=r"Podman's service is not running.*podman\.socket"):
        await create_backend("podman").find()


def ensure_engine(tmp_path, *arguments, system="debian", uid=0, **env):
    """Runs the script on a machine with no engine and no runtime, whose apt-get is a fake."""
    apt = tmp_path / "apt-get"
    apt.write_text(f'#!/bin/sh\necho "$@" >>{tmp_path}/asked; /bin/cp /bin/true {tmp_path}/runc\n')
    apt.chmod(0o755)
    bare = f"""
import os, platform, runpy, sys
from kernelpool.backends.docker import endpoint
from kernelpool.backends.oci import runtime
endpoint._DEFAULT_SOCKET = endpoint._PODMAN_SOCKET = runtime._SYSTEM_PATH = "{tmp_path}/none"
os.geteuid = lambda: {uid}
platform.freedesktop_os_release = lambda: {{"ID": "derived", "ID_LIKE": "{system}"}}
runpy.run_path("{ENSURE_ENGINE}", run_name="__main__")
"""
    env |= {"PATH": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path), "HOME": str(tmp_path)}
    command = [sys.executable, "-c", bare, *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_make_installs_runc_as_root_on_debian_and_says_so(tmp_path):
    done = ensure_engine(tmp_path, "--for-tests")
    assert (done.returncode, done.stdout) == (0, "-p support.no_docker\n"), done.stderr
    assert "Installed runc" in done.stderr and "left out" in done.stderr
    assert (tmp_path / "asked").read_text() == "install -y --no-install-recommends runc\n"


def test_make_installs_runc_when_the_embedded_backend_is_named(tmp_path):
    done = ensure_engine(tmp_path, KERNELPOOL_BACKEND="oci", DOCKER_HOST=f"unix://{tmp_path}/none")
    assert done.returncode == 0, done.stderr
    assert "Installed runc" in done.stderr


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"uid": 1000}, "again: sudo apt-get install -y --no-install-recommends runc uidmap"),
        ({"system": "fedora"}, "again: dnf install -y crun"),
        ({"CI": "true"}, "with CI set no test may be left out"),
    ],
)
def test_make_otherwise_stops_with_one_line(tmp_path, machine, words):
    done = ensure_engine(tmp_path, "--for-tests", **machine)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert words in done.stderr
    assert not (tmp_path / "asked").exists()


@pytest.fixture
def podman_machine(monkeypatch, tmp_path):
    """A Mac whose `podman` answers as Podman 5's source says."""

    def install(*machines):
        listing = json.dumps([{"Name": name, "Running": name == "running"} for name in machines])
        inspected = json.dumps([{"ConnectionInfo": {"PodmanSocket": {"Path": "%s"}}}])
        program = tmp_path / "podman"
        program.write_text(
            f"#!/bin/sh\ncase $2 in list) echo '{listing}';;\n"
            f"""inspect) printf '{inspected}' "{tmp_path}/${{3:-default}}.sock";; esac\n"""
        )
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        for module in (endpoint, choice):
            monkeypatch.setattr(
                module, "sys", SimpleNamespace(**vars(sys) | {"platform": "darwin"})
            )

    return install


async def test_on_macos_the_running_podman_machine_is_found(podman_machine, tmp_path):
    with Podman() as podman:
        podman_machine("default", "running")
        (tmp_path / "running.sock").symlink_to(podman.url.removeprefix("unix://"))
        for name in ("auto", "podman"):
            reached = await (await create_backend(name).find()).reach()
            assert (reached.product, reached.path) == ("Podman", f"{tmp_path}/running.sock")


async def test_on_macos_a_stopped_podman_machine_gets_its_own_fix(podman_machine, tmp_path):
    podman_machine("default")
    with pytest.raises(BackendError, match=r"default\.sock.*podman machine start"):
        await create_backend("podman").find()
    (tmp_path / "podman").write_text("#!/bin/sh\necho no machine >&2; exit 125")
    with pytest.raises(BackendError, match=r"Nothing here can run a sandbox.*podman machine start"):
        await create_backend("auto").find()
