"""Builds an image in the place where a backend will look for it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from pathlib import Path

from ..image import build_image
from . import create_backend
from .choice import FoundBackend
from .docker import DockerBackend, connect
from .docker.endpoint import Endpoint


def build_for(
    backend: str,
    *,
    packages: Sequence[str],
    requirements: Sequence[Path],
    base: str | None,
    tag: str | None,
    minimal: bool = False,
) -> str:
    # A cluster builds nothing: its images are built here, and pushed.
    if endpoint := asyncio.run(_engine("docker" if backend == "kubernetes" else backend)):
        with connect(endpoint) as client:
            return build_image(
                client,
                packages=packages,
                requirements=requirements,
                base=base,
                tag=tag,
                minimal=minimal,
            )

    from ..image import folders
    from .oci.host import Host
    from .oci.images import runner

    run = runner(Host.detect(None))
    return folders.build(
        run, packages=packages, requirements=requirements, base=base, tag=tag, minimal=minimal
    )


async def _engine(name: str) -> Endpoint | None:
    """None stands for the embedded backend."""
    backend = create_backend(name)
    try:
        found = await backend.find() if isinstance(backend, FoundBackend) else backend
        return await found.reach() if isinstance(found, DockerBackend) else None
    finally:
        await backend.close()
