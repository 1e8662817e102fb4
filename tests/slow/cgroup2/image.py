"""Takes the default image from the host's Docker (`id`, `export`) to the machine's (`adopt`)."""

import subprocess
import sys
from pathlib import Path

from kernelpool.backends.docker import connect
from kernelpool.image import ensure_image, hostbase, recipe

STUB = "stub:latest"


def export(client, folder, stub):
    from support.daemons import _empty_archive  # with pytest, too slow to import when emulated

    image = client.inspect_image(ensure_image(client))
    Path(folder).mkdir()
    container = client.create_container(image["Id"], ["true"], network_disabled=True)
    try:
        unpack = ["tar", "--extract", "--numeric-owner", "--directory", folder]
        with subprocess.Popen(unpack, stdin=subprocess.PIPE) as tar:
            tar.stdin.writelines(client.export(container))
    finally:
        client.remove_container(container)
    if tar.returncode:
        sys.exit("The image could not be unpacked.")
    Path(stub).write_bytes(_empty_archive(STUB, image, 1))


def adopt(client, disk, stub):
    list(client.load_image(Path(stub).read_bytes()))
    layer = client.inspect_image(STUB)["GraphDriver"]["Data"]["UpperDir"]
    subprocess.run(["mount", "-o", "ro", disk, layer], check=True)
    # The tag depends on the host's libraries, so here it is another.
    client.tag(STUB, *recipe.load().tag(hostbase.identity()).split(":"))


def identify(client):
    print(client.inspect_image(ensure_image(client))["Id"])


if __name__ == "__main__":
    with connect() as client:
        {"id": identify, "export": export, "adopt": adopt}[sys.argv[1]](client, *sys.argv[2:])
