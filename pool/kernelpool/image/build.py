"""Decides which image is wanted and on which base, and takes a build through its steps."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from platform import python_version
from typing import TYPE_CHECKING

from .. import cache, platforms
from ..errors import BackendError
from . import engine, hostbase, recipe

if TYPE_CHECKING:
    import docker

    from .progress import Display
    from .requirements import Wanted

DEFAULT_BASE = "python:3.12-slim"
HOST = "host"

_OTHER = "Choose another base, or give `kernelpool image build` its --platform."

_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_NAME = rf"(?:(?:[a-zA-Z0-9.-]+|\[[0-9a-fA-F:]+\])(?::\d+)?/)?{_PART}(?:/{_PART})*"
_TAG = re.compile(rf"{_NAME}(?::\w[\w.-]{{0,127}})?", re.ASCII)
_REFERENCE = re.compile(rf"{_TAG.pattern}(?:@sha256:[0-9a-f]{{64}})?", re.ASCII)


@dataclass(frozen=True)
class _Base:
    name: str
    platform: str
    image: str | None
    """The image's id. The host base has none until it is needed."""

    @property
    def identity(self) -> str:
        # In the containerd store, an id stands for all the platforms that its image has.
        return f"{self.image} {self.platform}" if self.image else hostbase.identity()


def ensure_image(client: docker.APIClient) -> str:
    """Return the tag of the default image, building it first if the engine lacks it.

    When the image is there, this prints nothing and asks no registry or index.
    """
    files, name = recipe.load(), base_name(None)
    if tag := _find(client, files, name):
        return tag
    with _building(files, name) as (display, scratch):
        # Whoever held the lock has most likely built it.
        return _find(client, files, name) or _build(
            client, files, _obtain_base(client, name, None, display), None, display, scratch
        )


def find_image(client: docker.APIClient) -> str | None:
    """The tag of the default image, if it needs no build."""
    return _find(client, recipe.load(), base_name(None))


def build_image(
    client: docker.APIClient,
    *,
    packages: Sequence[str] = (),
    requirements: Sequence[Path] = (),
    base: str | None = None,
    tag: str | None = None,
    minimal: bool = False,
    platform: str | None = None,
) -> str:
    """Build the default image plus `packages` and the files in `requirements`; return its tag.

    A package that is named replaces our pin of it. `base` is an image or "host". An image of
    the same wheels on the same base is reused. `minimal` starts from the kernel alone.
    `platform` is the engine's own unless it is given.
    """
    from .requirements import gather

    check_tag(tag)
    platform = platforms.check(platform)
    files = recipe.load().minimal() if minimal else recipe.load()
    name, wanted = base_name(base), gather(packages, requirements)
    with _building(files, name) as (display, scratch):
        custom = wanted if wanted.packages or wanted.constraints else None
        found = _obtain_base(client, name, platform, display)
        built = _build(client, files, found, custom, display, scratch)
    if tag is None:
        return built
    engine.add_tag(client, built, tag)
    return tag


def check_tag(tag: str | None) -> None:
    if tag is not None and not _TAG.fullmatch(tag):
        raise ValueError(
            f"{tag!r} is not a valid tag. Use a lower-case name, such as my-kernel or my-kernel:v2."
        )


def base_name(given: str | None) -> str | None:
    """The base that the user chose, or None, which allows falling back on the host."""
    name = given if given is not None else os.environ.get("KERNELPOOL_BASE", "").strip() or None
    if name is not None and not _REFERENCE.fullmatch(name):
        setting = "KERNELPOOL_BASE" if given is None else "The base"
        raise ValueError(
            f"{setting} is {name!r}, which is no image's name. "
            f"Give one such as {DEFAULT_BASE}, or {HOST}."
        )
    return name


def _find(client: docker.APIClient, files: recipe.Recipe, name: str | None) -> str | None:
    base = _Base(HOST, platforms.of_host(), None)
    if name != HOST:
        platform = engine.own_platform(client)
        if image := engine.image_id(client, name or DEFAULT_BASE, platform):
            base = _Base(name or DEFAULT_BASE, platform, image)
        elif name is not None:
            return None
        # Without the default base, an earlier fall-back counts, or each start would wait for the
        # registry again.
    tag = files.tag(base.identity)
    return tag if engine.image_id(client, tag) else None


@contextmanager
def _building(files: recipe.Recipe, name: str | None) -> Iterator[tuple[Display, Path]]:
    from .progress import Display

    display, succeeded = Display(), False
    key = files.tag(name or DEFAULT_BASE, hostbase.identity() if name == HOST else "")
    try:
        with (
            cache.exclusive(
                key.replace(":", "-"), lambda: display.step("Waiting for another build")
            ),
            tempfile.TemporaryDirectory(prefix="kernelpool-image-") as scratch,
        ):
            yield display, Path(scratch)
        succeeded = True
    except OSError as error:
        raise BackendError(
            f"Could not gather the image's files: {error}. The build needs to read the "
            "interpreter's files, and 1 GB in the temporary folder (TMPDIR)."
        ) from error
    finally:
        display.close(succeeded)


def _build(
    client: docker.APIClient,
    files: recipe.Recipe,
    base: _Base,
    custom: Wanted | None,
    display: Display,
    scratch: Path,
) -> str:
    from . import requirements, wheels

    tag = files.tag(base.identity)
    if custom is None and engine.image_id(client, tag):
        return tag

    display.say(f"Building the sandbox image on the base {base.name}. Later runs reuse it.")
    with _base_image(client, base, display, scratch) as image:
        target = engine.probe(client, image, base.platform, base.name)
        # An engine lets a pull pass whose image comes for another platform only.
        if not target or platforms.of_machine(target.markers["platform_machine"]) != base.platform:
            raise BackendError(f"The base {base.name} is not for {base.platform}. {_OTHER}")
        display.step(f"Fetching wheels for {target}")
        wanted = custom or requirements.Wanted()
        fetched = wheels.fetch(files.pins, wanted, target, scratch / "wheels", display.detail)
        if custom is not None:
            # "polars" means another wheel next month, so the tag follows the wheels.
            files = files.adding(package.name for package in custom.packages)
            tag = files.tag(base.identity, *map(wheels.digest, fetched))
            if engine.image_id(client, tag):
                display.close(succeeded=True)
                display.say(f"{tag} already holds these wheels.")
                return tag

        display.step("Sending the wheels to the engine")
        context = scratch / "context.tar"
        files.write_context(fetched, context)
        engine.build(
            client, image, base.platform, target.executable, files, context, tag, display.step
        )
    display.close(succeeded=True)
    display.say(f"Built {tag} in {display.seconds:.0f} s.")
    return tag


def _obtain_base(
    client: docker.APIClient, chosen: str | None, wanted: str | None, display: Display
) -> _Base:
    own = engine.own_platform(client)
    platform = wanted or own
    if chosen == HOST:
        if obstacle := _host_obstacle(platform, own):
            raise BackendError(
                f"The host cannot supply the base: {obstacle}. Name an image, such as "
                f"{DEFAULT_BASE}, in KERNELPOOL_BASE or --base."
            )
        return _Base(HOST, platform, None)

    name = chosen or DEFAULT_BASE
    if image := engine.image_id(client, name, platform):
        return _Base(name, platform, image)
    cached = engine.image_id(client, name)
    display.step(f"Pulling {name} for {platform}")
    try:
        image = engine.pull(client, name, platform, display.detail)
    except engine.PullFailed as error:
        failure = f"Could not pull {name}: {error}."
        if cached:
            failure += f" The engine's copy is not for {platform}."
        if chosen is not None:
            fix = _OTHER if cached else "Check the name, the network and `docker login`."
            raise BackendError(f"{failure} {fix}") from error
        if obstacle := _host_obstacle(platform, own):
            raise BackendError(
                f"{failure} The host cannot supply a base either: {obstacle}. Bring the image "
                "with `docker load`, or name one within reach in KERNELPOOL_BASE."
            ) from error
        display.say(f"{failure} Using this host's Python as the base instead.")
        return _Base(HOST, platform, None)
    if cached and cached != image and platform != own and "@" not in name:
        # The pull took the name from the copy that this machine's own containers use.
        engine.add_tag(client, cached, name)
    return _Base(name, platform, image)


def _host_obstacle(platform: str, engines: str) -> str | None:
    if obstacle := hostbase.obstacle():
        return obstacle
    if (ours := platforms.of_host()) != engines:
        return f"this host is {ours} and the engine is {engines}"
    return None if platform == ours else f"this host is {ours}, not {platform}"


@contextmanager
def _base_image(
    client: docker.APIClient, base: _Base, display: Display, scratch: Path
) -> Iterator[str]:
    if base.image is not None:
        yield base.image
        return
    display.step(f"Assembling a base from this host's Python {python_version()}")
    hostbase.write(scratch / "base.tar")
    image = engine.import_filesystem(client, scratch / "base.tar")
    try:
        yield image
    finally:
        # The engine refuses if an image was built on it, and that is the only time to keep it.
        engine.discard(client, image)
