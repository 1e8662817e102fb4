"""Each mistake gets one line with its cause and its mend, and leaves no container."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("leaves_nothing")


@pytest.mark.parametrize("command", [("run", "-c", "1"), ("demo",), ("prune",), ("image", "build")])
def test_no_engine(cli, monkeypatch, tmp_path, command):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    monkeypatch.setenv("KERNELPOOL_BACKEND", "docker")
    code, _, err = cli(*command)
    assert (code, err.count("\n")) == (125, 1)
    assert "Docker is not running" in err and "Start or install Docker" in err
    assert list(tmp_path.iterdir()) == []


def test_no_permission_on_the_socket(tmp_path):
    # Root may open any socket. Its capabilities are what let it, so the command runs without them.
    drop = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if os.getuid() == 0 else []
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path := str(tmp_path / "s"))
        listener.listen()
        os.chmod(path, 0)
        done = subprocess.run(
            [*drop, sys.executable, "-m", "kernelpool", "run", "--backend=docker", "-c", "1"],
            env=os.environ | {"DOCKER_HOST": f"unix://{path}"},
            capture_output=True,
            text=True,
        )
    assert (done.returncode, done.stderr.count("\n")) == (125, 1)
    assert "No permission" in done.stderr and "docker group" in done.stderr


def test_an_image_without_ipykernel(cli, own_daemon):
    client = own_daemon.client
    remove = (
        "import importlib.util, shutil;"
        "shutil.rmtree(importlib.util.find_spec('ipykernel').submodule_search_locations[0])"
    )
    container = client.create_container(
        own_daemon.image, ["-c", remove], user="0", entrypoint="python", network_disabled=True
    )
    client.start(container)
    assert client.wait(container)["StatusCode"] == 0
    client.commit(container, "no-kernel")
    client.remove_container(container)
    assert cli("run", "-c", "1", "--image", "no-kernel").is_error(125, "ipykernel", "image")


def test_failing_setup(cli):
    outcome = cli("run", "-c", "1", "--setup", "x = 1\nraise KeyError('\\x1b[2Jlost')")
    assert outcome.is_error(125, "setup", "KeyError", "lost")
    assert "\x1b" not in outcome.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--memory", "512"], ["memory", "512 bytes", "at least 96 MiB"]),
        (["--memory", "lots"], ["memory", "'512m'"]),
        (["--timeout", "-1"], ["timeout", "or more"]),
        (["--timeout", "soon"], ["--timeout must be seconds"]),
        (["--cpus", "nan"], ["cpus", "finite"]),
        (["--mounts", "~:/data"], ["home", "Mount a folder that holds only the data"]),
        (["--mounts", "data"], ["--mounts must be FOLDER:INSIDE"]),
        (["--input", "nope.csv"], ["nope.csv", "No such file", "Check the path"]),
        (["--input", "a/data", "--input", "b/data"], ["2 inputs are named data", "Rename"]),
        (["--output", "a/data"], ["a/data", "exists", "another path"]),
        (["--config", "nope.toml"], ["nope.toml", "No such file"]),
        (["--memroy", "1g"], ["--memroy", "--memory", "kernelpool run --help"]),
        (["script.py"], ["one thing to run"]),
    ],
)
def test_bad_arguments_are_refused_without_an_engine(cli, monkeypatch, tmp_path, arguments, words):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    for folder in ("a", "b"):
        Path(folder).mkdir()
        Path(folder, "data").touch()
    outcome = cli("run", "-c", "1", *arguments)
    assert outcome.is_error(2, *words), outcome


def test_a_script_that_cannot_be_read(cli):
    Path("picture.py").write_bytes(b"\x89PNG")
    assert cli("run").is_error(2, "a FILE, -c CODE, or -")
    assert cli("run", "nope.py").is_error(2, "nope.py", "No such file")
    assert cli("run", ".").is_error(2, "Is a directory", "Name a file")
    assert cli("run", "picture.py").is_error(2, "picture.py", "Save it as UTF-8", "--input")
    assert cli("run", "/dev/zero").is_error(2, "over 4 MiB")


def test_an_input_whose_link_leads_out_of_it(cli):
    Path("folder").mkdir()
    Path("secret").touch()
    Path("folder/link").symlink_to("../secret")
    outcome = cli("run", "-c", "1", "--input", "folder")
    assert outcome.is_error(2, "folder/link", "not followed", "by name"), outcome


def test_an_input_larger_than_the_workspace(cli):
    Path("big").write_bytes(bytes(2_000_000))
    outcome = cli("run", "-c", "1", "--input", "big", "--workspace", "1m")
    assert outcome.is_error(2, "big", "workspace holds 1 MiB", "Raise"), outcome
