"""A real engine, a package index that is a folder, and a recipe that builds in seconds."""

from __future__ import annotations

import importlib.metadata
import os
import socket
import subprocess
import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import docker
import pytest

from kernelpool.backends.docker import connect
from kernelpool.image import build, recipe
from support.daemons import MACHINE
from support.needs import need_host_base


class Index:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(
        self,
        name: str,
        version: str,
        requires: Sequence[str] = (),
        tag: str = "py3-none-any",
        python: str = ">=3",
    ) -> Path:
        path = self.folder / f"{name}-{version}-{tag}.whl"
        metadata = [
            "Metadata-Version: 2.1",
            f"Name: {name}",
            f"Version: {version}",
            f"Requires-Python: {python}",
            *(f"Requires-Dist: {each}" for each in requires),
        ]
        info = f"{name}-{version}.dist-info"
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr(f"{name}.py", f"version = {version!r}\n")
            wheel.writestr(f"{info}/METADATA", "\n".join(metadata) + "\n")
            wheel.writestr(
                f"{info}/WHEEL", f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}"
            )
            wheel.writestr(f"{info}/RECORD", "")
        return path

    def add_pip(self) -> str:
        """Pack this environment's pip again, and return its pin."""
        pip = importlib.metadata.distribution("pip")
        with zipfile.ZipFile(self.folder / f"pip-{pip.version}-py3-none-any.whl", "w") as wheel:
            for file in pip.files or ():
                if file.parts[0] != ".." and file.suffix != ".pyc":
                    wheel.write(file.locate(), str(file))
        return f"pip=={pip.version}"


@pytest.fixture(scope="session")
def client() -> Iterator[docker.APIClient]:
    with connect(MACHINE) as client:
        yield client


@pytest.fixture
def closed_port() -> Iterator[int]:
    # Bound and not listening: connections are refused, and nobody else can take the port.
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture(autouse=True)
def no_public_registry(monkeypatch: pytest.MonkeyPatch, closed_port: int) -> None:
    if os.environ["KERNELPOOL_BASE"] == "host":  # else the default image is on the default base
        monkeypatch.setattr(build, "DEFAULT_BASE", f"127.0.0.1:{closed_port}/python:3.12-slim")


@pytest.fixture
def index(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Index:
    """The only place where pip finds packages, set the way that a user would set it."""
    folder = tmp_path / "index"
    folder.mkdir()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    return Index(folder)


@pytest.fixture
def label(client: docker.APIClient) -> Iterator[str]:
    """Marks this test's images, as other tests share the engine. They are removed afterwards."""
    label = f"kernelpool-test-{uuid.uuid4().hex}"
    yield label
    # Newest first, as an image cannot go before those that are built on it.
    while images := client.images(filters={"label": label}):
        client.remove_image(max(images, key=lambda image: image["Created"])["Id"], force=True)


@pytest.fixture
def tiny(
    index: Index, label: str, monkeypatch: pytest.MonkeyPatch, tmp_path: Path
) -> recipe.Recipe:
    """The real recipe, with pins of nothing but pip and alpha 1.0."""
    need_host_base()
    index.add("alpha", "1.0")
    files = dict(recipe.load().files)
    files["minimal.txt"] = f"{index.add_pip()}\n".encode()
    files["requirements.txt"] = files["minimal.txt"] + b"alpha==1.0\n"
    # Compiling the standard library would be most of the build.
    files["install.py"] = files["install.py"].replace(b"(compile_bytecode,)", b"()")
    files["Dockerfile"] = files["Dockerfile"].replace(
        b"FROM ${BASE}\n", f"FROM ${{BASE}}\nLABEL {label}=1\n".encode()
    )
    tiny = recipe.Recipe(files)
    monkeypatch.setattr(recipe, "load", lambda: tiny)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tiny


@pytest.fixture(scope="session")
def run_in() -> Callable[..., subprocess.CompletedProcess[str]]:
    """Run Python in an image as a sandbox would: no root, no network, nothing but /tmp to write."""

    def run(image: str, code: str, user: str = "10001:10001") -> subprocess.CompletedProcess[str]:
        restrictions = ["--read-only", "--network=none", "--tmpfs=/tmp", f"--user={user}"]
        command = [
            "docker",
            "run",
            "--rm",
            "--pull=never",
            *restrictions,
            "--entrypoint=python",
            image,
        ]
        done = subprocess.run([*command, "-I", "-B", "-c", code], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run
