"""Images as folders in the user's cache, for the embedded backend. No engine takes part.

They come from the same recipe as an engine's, on the host base, and have the same tags.
"""

from __future__ import annotations

import os
import secrets
import shutil
import tarfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from platform import python_version
from typing import TYPE_CHECKING
from urllib.parse import quote

from .. import cache, platforms
from ..errors import BackendError
from . import hostbase, recipe
from .build import HOST, base_name, check_tag
from .target import PROBE, Target

if TYPE_CHECKING:
    from .progress import Display
    from .requirements import Wanted

#: Runs a command in a container whose root is the folder, as root and with no network. It passes
#: on each line that is printed, and returns why the command failed, or None.
Runner = Callable[[Path, Sequence[str], Callable[[str], None]], str | None]

_PARTIAL = ".partial-"


def find(tag: str) -> Path | None:
    path = _path(tag)
    return path.resolve() if path.is_dir() else None


def has_default() -> bool:
    """Raises if the default image could not be built here either."""
    _check_base(base_name(None))
    return find(recipe.load().tag(hostbase.identity())) is not None


def build(
    run: Runner,
    *,
    packages: Sequence[str] = (),
    requirements: Sequence[Path] = (),
    base: str | None = None,
    tag: str | None = None,
    minimal: bool = False,
    platform: str | None = None,
) -> str:
    """As `build_image` does for an engine. With no additions, an image in the cache is reused."""
    check_tag(tag)
    if platforms.check(platform) not in (None, platforms.of_host()):
        raise ValueError(f"Only an engine can build for {platform}. Add --backend docker.")
    _check_base(base_name(base))
    files, custom = recipe.load().minimal() if minimal else recipe.load(), None
    if packages or requirements:
        from .requirements import gather

        wanted = gather(packages, requirements)
        custom = wanted if wanted.packages or wanted.constraints else None
    built = files.tag(hostbase.identity())
    if custom or not find(built):
        with _building() as (display, scratch):
            # Whoever held the lock has most likely built it.
            if custom or not find(built):
                built = _build(run, files, custom, display, scratch)
    if tag is not None and _path(tag) != _path(built):
        _add_tag(built, tag)
    return tag or built


def _check_base(name: str | None) -> None:
    if name not in (None, HOST):
        raise BackendError(
            f"The embedded backend pulls no image, so it cannot build on the base {name}. Leave "
            "KERNELPOOL_BASE and --base out to build on this host's Python, or use Docker."
        )
    if obstacle := hostbase.obstacle():
        raise BackendError(
            f"The embedded backend builds its image from the host's Python, but {obstacle}. "
            "Give the folder of a root filesystem as `image`, or use Docker or Podman."
        )


def _store() -> Path:
    try:
        folder = cache.cache_folder() / "images"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError) as error:
        raise BackendError(
            f"There is no cache for the image: {error}. Set XDG_CACHE_HOME to a folder of yours."
        ) from error
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise BackendError(
            f"Others can change the images in {folder}. Set XDG_CACHE_HOME to a folder of yours, "
            "or fix its owner and mode."
        )
    return folder


def _path(tag: str) -> Path:
    if ":" not in tag.rpartition("/")[2]:
        tag += ":latest"
    # No colon, which separates paths in so many places.
    return _store() / quote(tag, safe=":").replace(":", "@")[:250]


@contextmanager
def _building() -> Iterator[tuple[Display, Path]]:
    from .progress import Display

    display, store, succeeded = Display(), _store(), False
    try:
        with cache.exclusive("images", lambda: display.step("Waiting for another build")) as alone:
            for left in store.glob(f"{_PARTIAL}*") if alone else ():
                shutil.rmtree(left, ignore_errors=True)  # its builder was killed
            # Beside the images, so that one appears whole, by a rename.
            scratch = store / f"{_PARTIAL}{secrets.token_hex(4)}"
            scratch.mkdir()
            try:
                yield display, scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
        succeeded = True
    except OSError as error:
        raise BackendError(
            f"Could not write the image: {error}. The build needs 2 GB in {store}; "
            "XDG_CACHE_HOME chooses another place."
        ) from error
    finally:
        display.close(succeeded)


def _build(
    run: Runner, files: recipe.Recipe, custom: Wanted | None, display: Display, scratch: Path
) -> str:
    from . import requirements, wheels

    display.say(f"Building the sandbox image in {scratch.parent}. Later runs reuse it.")
    display.step(f"Assembling a base from this host's Python {python_version()}")
    root = scratch / "root"
    hostbase.write(scratch / "base.tar")
    _unpack(scratch / "base.tar", root)
    # First, so that a host that can run no container says so before the long download.
    said: list[str] = []
    if failure := run(root, ["python", "-I", "-B", "-c", PROBE], said.append):
        raise BackendError(
            f"This host's Python does not run in a container: {failure}. "
            "Run kernelpool with another Python, or use Docker or Podman."
        )
    target = Target.from_probe("\n".join(said), HOST)

    display.step(f"Fetching wheels for {target}")
    wanted = custom or requirements.Wanted()
    fetched = wheels.fetch(files.pins, wanted, target, scratch / "wheels", display.detail)
    files = files.adding(package.name for package in wanted.packages)
    tag = files.tag(hostbase.identity(), *map(wheels.digest, fetched if custom else ()))
    if find(tag):
        display.close(succeeded=True)
        display.say(f"{tag} already holds these wheels.")
        return tag

    # What the Dockerfile does.
    context = root / recipe.FOLDER[1:]
    (context / "wheels").mkdir(parents=True)
    context.parent.chmod(0o755)
    for name, data in files.files.items():
        (context / name).write_bytes(data)
    for wheel in fetched:
        wheel.rename(context / "wheels" / wheel.name)

    def on_line(line: str) -> None:
        if line.startswith(recipe.STEP_MARK):
            display.step(line.removeprefix(recipe.STEP_MARK))

    if failure := run(root, recipe.install_command(target.executable), on_line):
        raise BackendError(
            f"The image did not build: {failure}. Check the free space in {scratch.parent}, "
            "and any packages that you chose."
        )
    try:
        root.rename(_path(tag))
    except OSError:
        if not find(tag):  # else a builder that had no lock was first
            raise
    display.close(succeeded=True)
    display.say(f"Built {tag} in {display.seconds:.0f} s.")
    return tag


def _unpack(archive: Path, root: Path) -> None:
    root.mkdir()
    root.chmod(0o755)
    with tarfile.open(archive) as tar:
        # We wrote it a moment ago, and some of its links are meant to be absolute.
        tar.extraction_filter = lambda member, _: member
        tar.extractall(root)
    archive.unlink()


def _add_tag(built: str, tag: str) -> None:
    link = _path(tag)
    fresh = link.with_name(f".link-{secrets.token_hex(4)}")
    try:
        fresh.symlink_to(_path(built).name)
        fresh.replace(link)
    except OSError as error:
        with suppress(OSError):
            fresh.unlink()
        raise BackendError(
            f"Could not tag the image as {tag}: {error.strerror}. Choose another name."
        ) from error
