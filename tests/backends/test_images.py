"""Named images: pulled when missing, pinned while the pool is open."""

from __future__ import annotations

import io
import json
import socket
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pytest
from docker.errors import NotFound

from kernelpool.backends.docker import connect
from kernelpool.errors import BackendError
from support.daemons import Daemon, wait_until
from support.needs import need_program

from .probe import Opener, ask, read_exactly


@pytest.fixture
def registry(tmp_path: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    name = "{}:{}".format(*address)
    settings = {"version": "0.1", "storage": {"inmemory": {}}, "http": {"addr": name}}
    (tmp_path / "config.yml").write_text(json.dumps(settings))

    def listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    command = [need_program("docker-registry"), "serve", str(tmp_path / "config.yml")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(listening, "the registry")
            yield name
        finally:
            server.kill()


async def test_missing_image_is_pulled_and_pulled_again_if_it_is_removed(
    open_backend: Opener, registry: str
) -> None:
    libraries = subprocess.check_output(["ldd", "/bin/cat"], text=True).split()
    files = ["/bin/cat", *(word for word in libraries if word.startswith("/"))]
    root = subprocess.run(["tar", "-ch", *files], check=True, capture_output=True).stdout
    name = f"{registry}/cat"
    with connect() as client:
        client.import_image_from_data(root, repository=name)
        client.push(name)
        client.remove_image(name)
        try:
            rig = await open_backend(image=name, command=("cat",))
            client.remove_image(name)
            for sandbox in (await rig.start(), await rig.start()):
                sandbox.write(b"pulled")
                assert await read_exactly(sandbox, 6) == b"pulled"
                await rig.destroy(sandbox)
        finally:
            with suppress(NotFound):
                client.remove_image(name)


async def test_image_that_the_registry_lacks_is_named(open_backend: Opener, registry: str) -> None:
    with pytest.raises(BackendError, match=f"no image {registry}/absent and could not get it"):
        await open_backend(image=f"{registry}/absent")


@pytest.mark.parametrize("name", ["", "two words", "a/../../info", "a?b", "UPPER"])
async def test_bad_image_name_is_refused(daemon: Daemon, open_backend: Opener, name: str) -> None:
    with pytest.raises(BackendError, match="docker images"):
        await open_backend(image=name)


async def test_moving_the_tag_does_not_change_an_open_pool(
    daemon: Daemon, open_backend: Opener, image: str
) -> None:
    daemon.client.tag(image, "moving")
    rig = await open_backend(image="moving")
    recipe = io.BytesIO(f"FROM {image}\nENV MOVED=1".encode())
    list(daemon.client.build(fileobj=recipe, tag="moving", rm=True))
    later = await open_backend(image="moving")
    moved = [await ask(await each.start(), "'MOVED' in os.environ") for each in (rig, later)]
    assert moved == [False, True]
