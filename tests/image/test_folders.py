"""Images as folders, built with no engine; and the same recipe on Podman."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelpool.backends.building import build_for
from kernelpool.backends.oci.host import Host
from kernelpool.backends.oci.images import provide_root, runner
from kernelpool.errors import BackendError
from kernelpool.image import folders, recipe
from support.daemons import Podman
from support.needs import need_root

CHECK = ["python", "-I", "-B", "-c", "import alpha, beta; print(alpha.version, beta.version)"]


@pytest.fixture
def small(index, monkeypatch, tmp_path):
    """The real recipe, with pins of nothing but pip and alpha 1.0, and no bytecode to compile."""
    need_root()
    index.add("alpha", "1.0")
    index.add("beta", "2.0")
    files = dict(recipe.load().files)
    files["requirements.txt"] = f"{index.add_pip()}\nalpha==1.0\n".encode()
    files["install.py"] = files["install.py"].replace(b"(compile_bytecode,)", b"()")
    monkeypatch.setattr(recipe, "load", lambda: recipe.Recipe(files))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return files


def build(backend="oci", **options):
    return build_for(
        backend, **{"packages": (), "requirements": (), "base": None, "tag": None} | options
    )


def test_racing_builders_build_once_and_clear_what_a_killed_one_left(small, tmp_path, capfd):
    store = tmp_path / "cache/kernelpool/images"
    (store / ".partial-killed/root").mkdir(parents=True)
    umask = os.umask(0o077)
    try:
        with ThreadPoolExecutor() as threads:
            tags = set(threads.map(lambda _: build(), range(3)))
    finally:
        os.umask(umask)
    [tag] = tags
    assert capfd.readouterr().err.count("Built ") == 1
    assert list(store.iterdir()) == [folders.find(tag)]
    closed = ["find", folders.find(tag), "!", "-type", "l", "!", "-perm", "-o=r", "-printf", "%P "]
    assert subprocess.check_output(closed, text=True).split() == ["root"]


def test_added_packages_are_in_the_folder_that_the_tag_names(small):
    assert build(packages=["beta"], tag="team/kernel") == "team/kernel"
    host, said = Host.detect(None), []
    root = provide_root(host, "team/kernel:latest")
    assert runner(host)(root.path, CHECK, said.append) is None
    assert said == ["1.0 2.0"]


def test_failed_build_gives_the_cause_and_leaves_nothing(small, tmp_path):
    small["install.py"] = b"raise SystemExit('no room')"
    with pytest.raises(BackendError, match=r"did not build: no room"):
        build()
    assert list((tmp_path / "cache/kernelpool/images").iterdir()) == []


def test_base_from_a_registry_is_refused(small):
    with pytest.raises(BackendError, match="pulls no image"):
        build(base="python:3.12-slim")


def test_cache_that_others_can_change_is_refused(small, tmp_path):
    (store := tmp_path / "cache/kernelpool/images").mkdir(parents=True)
    store.chmod(0o777)
    with pytest.raises(BackendError, match="Others can change"):
        build()


def test_podman_builds_the_recipe_too(small, monkeypatch):
    with Podman() as podman:
        monkeypatch.setenv("CONTAINER_HOST", podman.url)
        tag = build("podman", packages=["beta"], tag="mine")
        found = podman.client.inspect_image(tag)
        assert found["Config"]["User"] == "10001:10001"
        assert podman.containers() == []
