"""A blocking client from the docker library, for building and pulling images."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...errors import BackendError
from .endpoint import Endpoint, find_endpoint

if TYPE_CHECKING:
    import docker

_FIRST_ANSWER_SECONDS = 15
_ANSWER_SECONDS = 120


def connect(endpoint: Endpoint | None = None) -> docker.APIClient:
    """A client of the daemon that the `docker` command would use. The caller closes it."""
    # Imported here: it takes 0.1 s, and a pool whose image is named and present never needs it.
    import docker
    from docker.errors import DockerException
    from docker.tls import TLSConfig

    endpoint = endpoint or find_endpoint()

    class Client(docker.APIClient):
        # The library would parse every login in config.json as it starts, and fail on any that is
        # malformed. Each pull and push is given its own instead. With no entry at all, it would
        # read the file again.
        _general_configs = property(lambda _: {"auths": {"none.invalid": {}}}, lambda *_: None)

    def make(version: str) -> docker.APIClient:
        tls = endpoint.tls and TLSConfig(
            endpoint.tls.identity, endpoint.tls.authority, endpoint.tls.verify
        )
        client = Client(endpoint.url, version, _FIRST_ANSWER_SECONDS, tls or False)
        # Else HTTP_PROXY and REQUESTS_CA_BUNDLE would send it elsewhere than the sandboxes go.
        client.trust_env = False
        return client

    try:
        with make("1.41") as probe:
            version = probe.version(api_version=False)["ApiVersion"]
        client = make(version)
    except (DockerException, OSError, ValueError, LookupError) as error:
        raise BackendError(endpoint.explain(_root_cause(error))) from error
    client.timeout = _ANSWER_SECONDS
    return client


def _root_cause(error: BaseException) -> BaseException:
    """The system's own error, from under the layers that requests and urllib3 put on it."""
    while inner := error.__cause__ or error.__context__:
        if isinstance(error, OSError) and isinstance(error.errno, int):
            break
        error = inner
    return error
