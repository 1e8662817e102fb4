"""Builds an image in the place where a backend will look for it."""

from __future__ import annotations

import asyncio
from typing import Any

from ..image import build_image
from . import create_backend
from .choice import FoundBackend
from .docker import DockerBackend, connect
from .docker.endpoint import Endpoint


def build_for(backend: str, **options: Any) -> str:
    """`options` are those of `build_image`."""
    # A cluster builds nothing: its images are built here, and pushed.
    if endpoint := asyncio.run(_engine("docker" if backend == "kubernetes" else backend)):
        with connect(endpoint) as client:
            return build_image(client, **options)

    from ..image import folders
    from .oci.host import Host
    from .oci.images import runner

    return folders.build(runner(Host.detect(None)), **options)


async def _engine(name: str) -> Endpoint | None:
    """None stands for the embedded backend."""
    backend = create_backend(name)
    try:
        found = await backend.find() if isinstance(backend, FoundBackend) else backend
        return await found.reach() if isinstance(found, DockerBackend) else None
    finally:
        await backend.close()
