"""Makes a Spec's image present on the daemon, and pins it."""

from __future__ import annotations

import logging
import math
import posixpath
import re
from dataclasses import dataclass

from ...errors import BackendError
from ..threads import in_daemon_thread
from .api import Api, EngineError
from .client import connect, root_cause
from .endpoint import Endpoint

log = logging.getLogger("kernelpool")

_REFERENCE = re.compile(r"(?!.*(?:\.\.|//|/\.))[\w\[][\w.:/@\[\]-]*", re.ASCII)


@dataclass(frozen=True)
class PinnedImage:
    name: str
    id: str  # so that moving the tag does not change what a running pool starts
    volumes: frozenset[str]


async def provide_image(api: Api, name: str | None) -> PinnedImage:
    """Find the image; pull it if it is missing, or build it if it is the default one."""
    if name is not None:
        if not _REFERENCE.fullmatch(name):
            raise BackendError(f"image={name!r} is not the name of an image. See `docker images`.")
        if image := await _inspect(api, name):
            return image
    # A build or a pull takes as long as it takes, while the daemon lives.
    work = in_daemon_thread(lambda: _fetch(api.endpoint, name))
    fetched = await api.while_alive(work, math.inf)
    if image := await _inspect(api, fetched):
        return image
    raise BackendError(f"The image {fetched} was removed as soon as it was there. Try again.")


async def _inspect(api: Api, name: str) -> PinnedImage | None:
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
    return PinnedImage(name, found["Id"], paths)


def _fetch(endpoint: Endpoint, name: str | None) -> str:
    from docker.errors import APIError, DockerException
    from urllib3.exceptions import HTTPError

    with connect(endpoint) as client:
        try:
            if name is None:
                from ...image import ensure_image

                return ensure_image(client)
            log.info("Pulling the image %s", name)
            for step in client.pull(name, stream=True, decode=True):
                if "error" in step:
                    raise _not_pulled(name, step["error"])
            return name
        except DockerException as error:
            reason = error.explanation if isinstance(error, APIError) else error
            raise _not_pulled(name or "kernelpool", reason) from error
        except (OSError, HTTPError) as error:
            raise BackendError(endpoint.explain(root_cause(error))) from error


def _not_pulled(name: str, reason: object) -> BackendError:
    detail = " ".join(str(reason).split())[:400]
    return BackendError(
        f"Docker has no image {name} and could not get it ({detail}). Check the name and "
        "`docker login`, or leave `image` out to use the default one."
    )
