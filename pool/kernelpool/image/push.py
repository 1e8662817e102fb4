"""Sends a built image to a registry, from which a cluster's nodes can pull it."""

from __future__ import annotations

import docker
import docker.errors
import docker.utils

from ..errors import BackendError
from .credentials import login_for
from .engine import FAULTS, cause, error_in


def check_destination(name: str | None) -> str:
    """A name with no registry would go to Docker Hub, where an image is public by default."""
    registry, slash, _ = (name or "").partition("/")
    if name and slash and (registry == "localhost" or {".", ":"} & set(registry)):
        return name
    raise ValueError("--push needs a --tag with its registry, such as registry.example.com/name:1.")


def push_image(client: docker.APIClient, name: str) -> str:
    """Returns the name with its digest, which no later push can move."""
    repository, tag = docker.utils.parse_repository_tag(name)
    login = login_for(name)
    try:
        # With no tag, the engine would push every one that the repository has.
        for event in client.push(
            repository, tag or "latest", stream=True, decode=True, auth_config=login.credentials
        ):
            if failure := error_in(event):
                raise docker.errors.DockerException(failure)
            if "digest: " in event.get("status", ""):
                return f"{repository}@{event['status'].partition('digest: ')[2].split()[0]}"
    except FAULTS as error:
        raise BackendError(
            f"The image is built, but {name} could not be pushed ({login.explain(cause(error))}). "
            "Check the name and `docker login`."
        ) from None
    return name  # not every engine tells the digest
