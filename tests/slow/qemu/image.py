"""Takes the default image from the host's Docker (`id`, `export`) to the machine's (`adopt`).

Only a stub is loaded there: the image's settings, with empty layers, which become links to folders.
"""

import shutil
import subprocess
import sys
from pathlib import Path

from kernelpool.backends.docker import connect
from kernelpool.image import ensure_image, hostbase, recipe

STUB = "stub:latest"


def identify():
    with connect() as client:
        print(client.inspect_image(ensure_image(client))["Id"])


def export(folder, stub):
    Path(folder).mkdir()
    with connect() as client:
        image = client.inspect_image(ensure_image(client))
        container = client.create_container(image["Id"], ["true"], network_disabled=True)
        try:
            unpack = ["tar", "--extract", "--numeric-owner", "--directory", folder]
            with subprocess.Popen(unpack, stdin=subprocess.PIPE) as tar:
                tar.stdin.writelines(client.export(container))
        finally:
            client.remove_container(container)
    if tar.returncode:
        sys.exit("The image could not be unpacked.")
    write_stub(stub, image["Architecture"], 1, image["Config"])


def write_stub(stub, architecture, layers, config=None):
    from support.daemons import _empty_archive  # with pytest, too slow to import when emulated

    image = {"Id": "stub", "Architecture": architecture, "Config": config or {}}
    Path(stub).write_bytes(_empty_archive(STUB, image, int(layers)))


def adopt(stub, *folders):
    with connect() as client:
        list(client.load_image(Path(stub).read_bytes()))
        found = client.inspect_image(STUB)["GraphDriver"]["Data"]
        layers = [found["UpperDir"], *filter(None, found.get("LowerDir", "").split(":"))]
        for layer, folder in zip(layers, folders, strict=True):
            shutil.rmtree(layer)
            Path(layer).symlink_to(folder)
        # The tag depends on the host's libraries, so here it is another.
        client.tag(STUB, *recipe.load().tag(hostbase.identity()).split(":"))


if __name__ == "__main__":
    actions = {"id": identify, "export": export, "write-stub": write_stub, "adopt": adopt}
    actions[sys.argv[1]](*sys.argv[2:])
