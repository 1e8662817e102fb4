"""Named images: pulled when missing, pinned while the pool is open."""

from __future__ import annotations

import io
import subprocess
from contextlib import suppress

import pytest
from docker.errors import NotFound

from kernelpool.backends.docker import connect
from kernelpool.errors import BackendError
from support.daemons import Daemon

from .probe import Opener, ask, read_exactly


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
