"""Makes a Spec's image present on the daemon, and pins it."""

from __future__ import annotations

import logging
import math
import posixpath
import re
from dataclasses import dataclass

from ... import platforms
from ...errors import BackendError
from ..threads import in_daemon_thread
from .api import Api, EngineError
from .client import connect
from .endpoint import Endpoint

log = logging.getLogger("kernelpool")

_REFERENCE = re.compile(r"(?!.*(?:\.\.|//|/\.))[\w\[][\w.:/@\[\]-]*", re.ASCII)


@dataclass(frozen=True)
class PinnedImage:
    name: str
    id: str  # so that moving the tag does not change what a running pool starts
    volumes: frozenset[str]
    platform: str


async def has_image(api: Api, name: str | None) -> bool:
    """Whether `provide_image` would neither pull nor build."""
    if name is not None:
        return await _inspect(api, name) is not None

    def find() -> bool:
        from ...image import find_image

        with connect(api.endpoint) as client:
            return find_image(client) is not None

    return await api.while_alive(in_daemon_thread(find))


async def provide_image(api: Api, name: str | None) -> PinnedImage:
    """Find the image; pull it if it is missing, or build it if it is the default one."""
    if name is not None and (image := await _inspect(api, name)):
        return image
    # A build or a pull takes as long as it takes, while the daemon lives.
    work = in_daemon_thread(lambda: _fetch(api.endpoint, name))
    fetched = await api.while_alive(work, math.inf)
    if image := await _inspect(api, fetched):
        return image
    raise BackendError(f"The image {fetched} was removed as soon as it was there. Try again.")


async def _inspect(api: Api, name: str) -> PinnedImage | None:
    if not _REFERENCE.fullmatch(name):
        raise BackendError(f"image={name!r} is not the name of an image. See `docker images`.")
    try:
        found = await api.get(f"/images/{name}/json")
    except EngineError as refusal:
        if refusal.status == 404:
            return None
        raise BackendError(
            f"Docker cannot use the image {name}: {refusal.reason}. See `docker images`."
        ) from None
    volumes = (found.get("Config") or {}).get("Volumes") or ()
    paths = frozenset(posixpath.normpath("/" + path.lstrip("/")) for path in volumes)
    return PinnedImage(name, found["Id"], paths, platforms.of_image(found))


def _fetch(endpoint: Endpoint, name: str | None) -> str:
    from ...image import engine, ensure_image

    with connect(endpoint) as client:
        if name is None:
            return ensure_image(client)
        log.info("Pulling the image %s", name)
        try:
            engine.pull(client, name)
        except engine.PullFailed as error:
            raise BackendError(
                f"{endpoint.product} has no image {name} and could not get it ({error}). Check "
                "the name and `docker login`, or leave `image` out to use the default one."
            ) from error
        return name
