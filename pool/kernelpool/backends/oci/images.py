"""What `image` means with no engine to keep images: a folder that holds a root filesystem."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Sequence
from contextlib import aclosing
from pathlib import Path

from ...errors import BackendError
from ...image import folders, recipe
from ...mounts import check_mounts
from . import plans
from .fork_server import ForkServer
from .host import Host
from .roots import Root
from .runtime import cause
from .sandbox import OciSandbox, RuntimeFailed

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def provide_root(host: Host, image: str | None) -> Root:
    """Blocks, for as long as it takes if the default image must be built."""
    if image is not None and image.startswith(("/", ".", "~")):
        return _root(image, _checked_folder(image))
    name = image or folders.build(runner(host))
    if path := folders.find(name):
        status = path.stat()  # a tag can be built again, with other files
        return _root(name, path, f"{path} {status.st_ino} {status.st_mtime_ns}")
    raise BackendError(
        f"The embedded backend has no image {name!r}, and pulls none. Give a tag from "
        "`kernelpool image build --backend oci`, or the path of a folder with a root filesystem "
        "(such as ./rootfs, from `docker export`); or leave `image` out."
    )


def runner(host: Host) -> folders.Runner:
    def run(folder: Path, command: Sequence[str], on_line: Callable[[str], None]) -> str | None:
        root = Root("", folder, {"PATH": _PATH, **recipe.load().environment})
        plan = plans.for_build(host, root, command)

        async def build() -> str | None:
            async with aclosing(ForkServer()) as server:
                return await _run(host, OciSandbox(plan, server=server), on_line)

        return asyncio.run(build())

    return run


async def _run(host: Host, sandbox: OciSandbox, on_line: Callable[[str], None]) -> str | None:
    try:
        await sandbox.created()
        await sandbox.start()
        partial = b""
        while data := await sandbox.read():
            *lines, partial = (partial + data).split(b"\n")
            for line in lines:
                on_line(line.decode(errors="replace"))
    except RuntimeFailed as failure:
        why = cause(str(failure))
        raise BackendError(
            f"{host.runtime.kind} could not start a container: {why}. {host.fix(why)}"
        ) from None
    finally:
        ending = await sandbox.destroy()
    if ending.exit_code == 0:
        return None
    return " ".join([*ending.stderr.strip().splitlines()[-3:], f"(exit code {ending.exit_code})"])


def _checked_folder(image: str) -> Path:
    try:
        # Cells see all of it, as they do a mount.
        [folder] = check_mounts({image: "/image"})
    except ValueError as error:
        reason = str(error).partition(": ")[2].partition(". ")[0]
        raise BackendError(
            f"image={image!r} cannot be a sandbox's root: {reason}. "
            "Give a folder that holds only an image's files."
        ) from None
    return Path(folder)


def _root(name: str, path: Path, id: str = "") -> Root:
    # A folder has no settings of its own, so it gets those of the recipe that fit it.
    fitting = {
        key: value
        for key, value in recipe.load().environment.items()
        if not value.startswith("/") or os.path.lexists(path / value[1:])
    }
    return Root(name, path, {"PATH": _PATH, **fitting}, id)
