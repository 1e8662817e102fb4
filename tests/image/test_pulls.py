"""Pulls by a real engine from a real registry: logins, platforms and errors."""

import base64
import io
import json
import os
import tarfile

import pytest

from kernelpool import platforms
from kernelpool.backends.docker import connect
from kernelpool.errors import BackendError
from kernelpool.image import build, build_image, engine, ensure_image, find_image, hostbase
from kernelpool.image.push import push_image
from support.daemons import MACHINE, tar_of
from support.registry import PASSWORD, USER, behind_a_login, publish

MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}


def login(password):
    return f"""echo '{json.dumps({"Username": USER, "Secret": password})}'"""


HELPERS = {
    "works": login(PASSWORD),
    "expired": login("old-password"),
    "fails": "echo your session has ended; exit 1",
    "garbles": f"echo {PASSWORD}",
}


@pytest.fixture
def hub(registry, label):
    for name in ("public", "private"):
        publish(registry, name, {platforms.of_host()[6:]: tar_of({name: b""})}, label)
    with behind_a_login(registry) as address:
        yield address


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Writes config.json, and gives a client made after it. Helpers note their calls in "asked"."""
    for name, script in HELPERS.items():
        helper = tmp_path / f"docker-credential-{name}"
        helper.write_text(f"#!/bin/sh\necho {name} $1 $(cat) >>{tmp_path}/asked\n{script}\n")
        helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))

    def write(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return connect(MACHINE)

    return write


@pytest.mark.parametrize(
    ("helper", "words"),
    [
        ("absent", "docker-credential-absent, which config.json names, is not on the PATH"),
        ("fails", "docker-credential-fails failed: .*your session has ended"),
        ("garbles", "what docker-credential-garbles has for that registry is malformed"),
        ("expired", "(?i)unauthorized"),
    ],
)
def test_broken_helper_stops_only_a_private_pull_and_is_named(configure, hub, helper, words):
    with configure(credsStore=helper) as client:
        assert engine.pull(client, f"{hub}/public") == engine.image_id(client, f"{hub}/public")
        with pytest.raises(engine.PullFailed, match=words) as caught:
            engine.pull(client, f"{hub}/private")
    assert "-password" not in str(caught.value)


@pytest.mark.parametrize("kept_by", ["helper", "file"])
def test_private_pull_reads_the_login_of_its_registry_and_no_other(
    configure, hub, tmp_path, kept_by
):
    helpers = {"a.invalid": "fails", "b.invalid": "absent"}
    auths = {"c.invalid": {"auth": "not base64"}, "d.invalid": None}
    if kept_by == "helper":
        helpers[hub] = "works"
    else:
        auths[f"http://{hub}"] = {"auth": base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()}
    (asked := tmp_path / "asked").touch()
    with configure(credHelpers=helpers, auths=auths) as client:
        assert engine.pull(client, f"{hub}/private") == engine.image_id(client, f"{hub}/private")
    assert asked.read_text() == f"works get {hub}\n" * (kept_by == "helper")


def test_offline_build_reads_no_login_and_sends_none(configure, tiny, tmp_path, monkeypatch):
    tiny.files["install.py"] = b""
    auths = {"a.invalid": {"auth": base64.b64encode(b"me:secret").decode()}}
    with configure(credsStore="works", credHelpers={"b.invalid": "fails"}, auths=auths) as client:
        headers, send = set(), client.send
        monkeypatch.setattr(
            client, "send", lambda r, **k: headers.update(r.headers) or send(r, **k)
        )
        assert engine.image_id(client, ensure_image(client))
    assert "User-Agent" in headers
    assert not {"X-Registry-Auth", "X-Registry-Config"} & headers
    assert not (tmp_path / "asked").exists()


@pytest.fixture
def architectures(client):
    """The engine's own, and the other."""
    own = engine.own_platform(client).removeprefix("linux/")
    return own, *MACHINES.keys() - {own}


def test_base_and_wheels_follow_the_platform_that_is_asked(
    client, tiny, index, label, registry, architectures, tmp_path, monkeypatch
):
    """No emulator is at hand, so the other platform's base is this Python under another name."""
    own, other = architectures
    hostbase.write(base := tmp_path / "base.tar")
    native = base.read_bytes()
    with tarfile.open(base, "a") as tar:
        library = next(name for name in tar.getnames() if name.endswith("/platform.py"))
        source = f"import platform; platform.machine = lambda: {MACHINES[other]!r}".encode()
        entry = tarfile.TarInfo(library.replace("platform.py", "sitecustomize.py"))
        entry.size = len(source)
        tar.addfile(entry, io.BytesIO(source))
    name = publish(registry, "python", {own: native, other: base.read_bytes()}, label)
    (index.folder / "alpha-1.0-py3-none-any.whl").unlink()
    for machine in MACHINES.values():
        index.add("alpha", "1.0", tag=f"py3-none-manylinux2014_{machine}")
    tiny.files["install.py"] = b""  # so the wheels stay in the image
    monkeypatch.delenv("KERNELPOOL_BASE")
    monkeypatch.setattr(build, "DEFAULT_BASE", name)

    def check(tag, architecture):
        assert client.inspect_image(tag)["Architecture"] == architecture
        container = client.create_container(tag, "true", platform=f"linux/{architecture}")
        try:
            wheel = f"alpha-1.0-py3-none-manylinux2014_{MACHINES[architecture]}.whl"
            assert b"".join(client.get_archive(container, f"/opt/recipe/wheels/{wheel}")[0])
        finally:
            client.remove_container(container)

    # The engine's copy of the base is now the other platform's.
    check(foreign := build_image(client, platform=f"linux/{other}"), other)
    assert find_image(client) is None
    check(default := ensure_image(client), own)

    # A build for the other one leaves the base's name with the copy that this engine runs.
    assert build_image(client, platform=MACHINES[other]) == foreign != default
    assert find_image(client) == default


@pytest.mark.parametrize("in_registry", [True, False])
def test_base_of_another_platform_only_is_refused(
    client, tiny, label, registry, closed_port, architectures, in_registry
):
    own, other = architectures
    name = publish(registry, "foreign", {other: tar_of({"file": b""})}, label)
    if not in_registry:
        image, name = engine.pull(client, name, f"linux/{other}"), f"127.0.0.1:{closed_port}/mine"
        engine.add_tag(client, image, name)
    with pytest.raises(BackendError, match=f"not for linux/{own}.*--platform"):
        build_image(client, base=name)


def test_host_base_is_refused_for_another_platform(client, tiny, architectures):
    with pytest.raises(BackendError, match=f"cannot supply .* not linux/{architectures[1]}"):
        build_image(client, platform=architectures[1])


@pytest.mark.parametrize(
    ("event", "words"),
    [
        ({"errorDetail": {"message": "no space left"}}, "no space left"),
        ({"error": "no space left"}, "no space left"),
        ({"errorDetail": {"code": 507}}, "507"),
    ],
)
def test_error_is_read_from_either_field(client, monkeypatch, tmp_path, event, words):
    """Engines still send both, so each stream is staged."""
    for call in ("pull", "push"):
        monkeypatch.setattr(client, call, lambda *_, **__: [{"status": "Preparing"}, event])
    monkeypatch.setattr(client, "import_image_from_data", lambda *_, **__: json.dumps(event))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    (config := tmp_path / "config.json").write_text("{}")
    calls = {
        engine.pull: "a.invalid/b",
        push_image: "a.invalid/b",
        engine.import_filesystem: config,
    }
    for call, argument in calls.items():
        with pytest.raises(BackendError, match=words):
            call(client, argument)
