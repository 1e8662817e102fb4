"""Real builds of a small recipe."""

import io
import os
import pickle
import subprocess
import sys
import tarfile
import uuid
import zipfile
from pathlib import Path

import docker
import pytest

from kernelpool.errors import BackendError
from kernelpool.image import build, build_image, engine, ensure_image, hostbase

RACER = """
import os, pickle, sys, docker
from concurrent.futures import ThreadPoolExecutor
from kernelpool.image import ensure_image, recipe

os.umask(0o077)
tiny = pickle.load(sys.stdin.buffer)
recipe.load = lambda: tiny

def ensure(_):
    return ensure_image(docker.APIClient(version="auto", **docker.utils.kwargs_from_env()))

print(*ThreadPoolExecutor(2).map(ensure, range(2)))
"""


def import_base(client, label, archive, repository=None):
    changes = [f"LABEL {label}=1", "ENV PATH=/usr/local/bin:/usr/bin", 'ENTRYPOINT ["false"]']
    client.import_image_from_data(archive.read_bytes(), repository, changes=[*changes, "USER 7"])
    return client.images(filters={"label": label})[0]["Id"]


def test_racing_processes_and_threads_build_once(client, tiny, run_in):
    racers = [
        subprocess.Popen(
            [sys.executable, "-c", RACER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for _ in range(2)
    ]
    for racer in racers:
        racer.stdin.write(pickle.dumps(tiny))
        racer.stdin.flush()
    tags, said = (
        b"".join(part).decode() for part in zip(*(r.communicate() for r in racers), strict=True)
    )

    assert tags.split() == [ensure_image(client)] * 4, said
    assert said.count("Installing the packages") == 1
    assert "Waiting for another build" in said
    assert "\x1b" not in said
    assert run_in(tags.split()[0], "import alpha; print(alpha.version)").stdout == "1.0\n"


def test_with_no_registry_the_host_is_the_base_and_the_user_is_told_once(
    client, tiny, monkeypatch, capfd, run_in
):
    monkeypatch.delenv("KERNELPOOL_BASE")
    tag = ensure_image(client)

    out, said = capfd.readouterr()
    assert out == ""
    assert f"Could not pull {build.DEFAULT_BASE}" in said
    assert "connection refused" in said
    assert "Using this host's Python" in said
    assert run_in(tag, "import sys; print(sys.version)").stdout == f"{sys.version}\n"

    monkeypatch.setattr(client, "pull", lambda *a, **k: pytest.fail("asked the registry again"))
    assert ensure_image(client) == tag
    assert capfd.readouterr() == ("", "")


def test_the_default_base_is_pulled_and_hardened(
    client, tiny, label, registry, tmp_path, monkeypatch, capfd, run_in
):
    archive = tmp_path / "base.tar"
    hostbase.write(archive)
    with tarfile.open(archive, "a") as tar:
        for name, mode in [("usr/bin/curl", 0o755), ("usr/bin/su", 0o4755)]:
            entry = tarfile.TarInfo(name)
            entry.mode = mode
            tar.addfile(entry)
    name = f"{registry}/python"
    import_base(client, label, archive, name)
    assert '"error"' not in client.push(name, "latest")
    client.remove_image(name)
    monkeypatch.delenv("KERNELPOOL_BASE")
    monkeypatch.setattr(build, "DEFAULT_BASE", name)

    tag = ensure_image(client)

    said = capfd.readouterr().err
    assert f"Pulling {name}" in said
    assert "this host's" not in said
    code = "import os; print(os.path.exists('/usr/bin/curl'), oct(os.stat('/usr/bin/su').st_mode))"
    assert run_in(tag, code).stdout == "False 0o100755\n"
    assert ensure_image(client) == tag
    assert capfd.readouterr().err == ""


def test_a_custom_image_adds_packages_overrides_pins_and_is_reused(
    client, tiny, index, tmp_path, run_in, capfd
):
    index.add("alpha", "2.0")
    index.add("beta", "1.0", ["gamma"])
    index.add("gamma", "3.0")
    file = tmp_path / "requirements.txt"
    file.write_text("# from PowerShell\r\nalpha>=2\r\n", encoding="utf-16")
    name = f"kernelpool-test:{uuid.uuid4().hex}"

    assert build_image(client, packages=["beta"], requirements=[file], tag=name) == name
    code = "import alpha, beta, gamma; print(alpha.version, beta.version, gamma.version)"
    assert run_in(name, code).stdout == "2.0 1.0 3.0\n"

    capfd.readouterr()
    again = build_image(client, packages=["alpha==2.0", "beta"])
    assert "Installing" not in capfd.readouterr().err
    assert engine.image_id(client, again) == engine.image_id(client, name)
    assert again != tiny.tag(hostbase.identity())


def test_a_minimal_image_has_only_what_was_added_and_no_layer_holds_a_wheel(
    client, tiny, index, run_in
):
    with zipfile.ZipFile(index.add("beta", "1.0"), "a") as wheel:
        wheel.comment = b"only in the wheel"
    tag = build_image(client, packages=["beta"], minimal=True)

    code = "import beta, importlib.util; print(importlib.util.find_spec('alpha'))"
    assert run_in(tag, code).stdout == "None\n"
    code = """
import importlib.metadata
print([d.name for d in importlib.metadata.distributions() if d.read_text("REQUESTED") is not None])
"""
    assert run_in(tag, code).stdout == "['beta']\n"
    saved = b"".join(client.get_image(tag))
    assert b"Name: beta" in saved
    assert b"only in the wheel" not in saved


def test_a_base_gets_the_commands_the_time_zones_and_the_login_path_that_it_lacks(
    client, tiny, index, label, tmp_path, run_in
):
    """As Debian 13's slim image: no older names of time zones, and a profile that sets the PATH."""
    hostbase.write(whole := tmp_path / "whole.tar")
    with tarfile.open(whole) as source, tarfile.open(tmp_path / "slim.tar", "w") as slim:
        for entry in source:
            if entry.name.rpartition("/")[2] not in ("unzip", "xz", "bzip2"):
                slim.addfile(entry, source.extractfile(entry) if entry.isfile() else None)
        slim.addfile(tarfile.TarInfo("usr/share/zoneinfo/Etc/UTC"))
        profile = b"export PATH=/usr/bin:/usr/games"
        entry = tarfile.TarInfo("etc/profile")
        entry.size = len(profile)
        slim.addfile(entry, io.BytesIO(profile))
    with zipfile.ZipFile(index.add("zones", "1.0"), "a") as wheel:
        wheel.writestr("tzdata/__init__.py", "")
        wheel.writestr("tzdata/zoneinfo/US/Eastern", "five hours behind")
    tag = build_image(client, packages=["zones"], base=import_base(client, label, Path(slim.name)))

    line = """cd /tmp; xz < /usr/share/zoneinfo/US/Eastern | bzip2 > z.xz.bz2; zip -q a z.xz.bz2
unzip -q a.zip -d out; bzip2 -d out/z.xz.bz2; xz -dc out/z.xz"""
    assert run_in(tag, f"import os; os.system({line!r})").stdout == "five hours behind"

    line = "PATH=/usr/bin:/packages/bin bash -l -c 'echo $PATH'"
    path = run_in(tag, f"import os; os.system({line!r})").stdout
    assert path == "/usr/bin:/packages/bin:/usr/bin:/usr/games\n"


def test_a_failed_build_gives_the_cause_and_leaves_no_image(
    client, tiny, index, label, monkeypatch
):
    tiny.files["install.py"] = b"raise SystemExit('the disk is on fire')"
    bases = []
    real = engine.import_filesystem
    monkeypatch.setattr(engine, "import_filesystem", lambda *a: bases.append(real(*a)) or bases[0])

    with pytest.raises(BackendError, match="did not build: the disk is on fire") as caught:
        ensure_image(client)

    assert "\n" not in str(caught.value)
    assert client.images(all=True, filters={"label": label}) == []
    assert client.containers(all=True, filters={"label": label}) == []
    assert engine.image_id(client, bases[0]) is None


def test_a_base_without_python_is_refused_and_left_alone(client, tiny, label, tmp_path):
    archive = tmp_path / "empty.tar"
    with tarfile.open(archive, "w") as tar:
        tar.addfile(tarfile.TarInfo("nothing"), io.BytesIO())
    base = import_base(client, label, archive)

    with pytest.raises(BackendError, match=r"has no Python that runs \(none on its PATH\)"):
        build_image(client, base=base)
    assert engine.image_id(client, base) == base
    assert client.containers(all=True, filters={"label": label}) == []


def test_a_base_that_the_user_chose_is_never_swapped_for_the_host(
    client, tiny, closed_port, monkeypatch
):
    monkeypatch.setenv("KERNELPOOL_BASE", f"127.0.0.1:{closed_port}/mine:1")
    with pytest.raises(BackendError, match=r"Could not pull .*/mine:1: .*refused.*docker login"):
        ensure_image(client)


def test_no_registry_and_a_host_that_is_not_linux_gives_both_causes(client, tiny, monkeypatch):
    monkeypatch.delenv("KERNELPOOL_BASE")
    monkeypatch.setattr(hostbase, "sys", type("sys", (), {**vars(sys), "platform": "darwin"}))
    with pytest.raises(BackendError, match=r"Could not pull .* not Linux.*docker load"):
        ensure_image(client)


def test_the_host_base_is_refused_for_an_engine_of_another_architecture(client, tiny, monkeypatch):
    monkeypatch.setattr(client, "info", lambda: {"Architecture": "s390x"})
    with pytest.raises(BackendError, match="the engine is linux/s390x"):
        ensure_image(client)


def test_an_engine_that_does_not_answer_is_a_backend_error(closed_port):
    with (
        docker.APIClient(f"tcp://127.0.0.1:{closed_port}", version="1.41") as client,
        pytest.raises(BackendError, match="docker info"),
    ):
        ensure_image(client)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"base": "python\nRUN id"}, "no image's name"),
        ({"base": ""}, "no image's name"),
        ({"tag": "My Kernel"}, "not a valid tag"),
        ({"packages": "polars"}, "takes a list"),
        ({"packages": ["--no-index"]}, "not a requirement"),
        ({"requirements": [os.devnull + "/missing.txt"]}, "Cannot read"),
    ],
)
def test_bad_arguments_are_refused_before_the_engine_is_asked(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_image(None, **arguments)


def test_the_tag_changes_with_each_file_of_the_recipe_and_with_the_base(tiny):
    tags = {tiny.tag("one base"), tiny.tag("another")}
    for name in tiny.files:
        tiny.files[name] += b"\n"
        tags.add(tiny.tag("one base"))
    assert len(tags) == len(tiny.files) + 2
