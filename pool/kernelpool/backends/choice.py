"""Finds the engine that backend="auto" or backend="podman" stands for, and says which it is."""

from __future__ import annotations

import logging
import os
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress

from ..errors import BackendError
from ..spec import Spec
from .base import Backend, Engine, Sandbox, Volume
from .docker import DockerBackend
from .docker.endpoint import PODMAN, Endpoint, find_endpoint, find_podman
from .threads import in_daemon_thread

log = logging.getLogger("kernelpool")

_WITHOUT = "To do without it, set backend='oci' (for a command, KERNELPOOL_BACKEND=oci)."

_told: set[str] = set()
_tell_always = False


def tell_every_choice() -> None:
    """From now on say on stderr which engine is chosen, even when it is the first choice."""
    global _tell_always
    _tell_always = True


class FoundBackend:
    """Looks for its engine when it is first used, and keeps to that one."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._owner = secrets.token_hex(8)
        self._found: Backend | None = None

    async def find(self) -> Backend:
        if self._found is None:
            search = _podman if self._name == "podman" else _first_usable
            self._found = await search(self._owner)
        return self._found

    async def open(self, spec: Spec) -> Engine:
        return await (await self.find()).open(spec)

    async def start(self, *, full_share: bool = False, spec: Spec | None = None) -> Sandbox:
        return await (await self.find()).start(full_share=full_share, spec=spec)

    async def create_volume(self, spec: Spec) -> Volume:
        return await (await self.find()).create_volume(spec)

    async def sweep(self, disk_folder: str | None = None) -> list[str]:
        return await (await self.find()).sweep(disk_folder)

    async def close(self) -> None:
        if self._found is not None:
            await self._found.close()


def embedded() -> Backend:
    if sys.platform != "linux":
        raise BackendError("The embedded backend needs Linux. Use Docker or Podman here.")
    from .oci import OciBackend

    return OciBackend()


async def reach_engine(owner: str = "") -> tuple[DockerBackend, Endpoint] | None:
    """Docker, or else Podman; None if neither is there. One that is named or unwell is an error."""
    searches: list[Callable[[], Endpoint]] = [find_endpoint, find_podman]
    if os.environ.get("CONTAINER_HOST", "").strip() and not find_endpoint().named:
        searches = [find_podman]
    for search in searches:
        backend = DockerBackend(search, owner)
        try:
            return backend, await backend.reach()
        except BackendError as error:
            # One that is there is most likely the one that the user expects.
            if search().named or not _absent(error):
                if sys.platform != "linux":
                    raise
                raise BackendError(f"{error} {_WITHOUT}") from error
    return None


async def _first_usable(owner: str) -> Backend:
    if found := await reach_engine(owner):
        backend, endpoint = found
        fell_back = not endpoint.named and endpoint.url != find_endpoint().url
        why = "Docker is not running. " * fell_back
        _say(f"{why}Using {endpoint.product} at {endpoint.url}.", fell_back)
        return backend

    fixes = "Start or install Docker, or Podman's service"
    if sys.platform == "linux":
        from .oci.runtime import INSTALL, first_installed

        if runtime := await in_daemon_thread(first_installed):
            _say(
                "Neither Docker nor Podman is running. "
                f"Using the embedded backend, with {os.path.basename(runtime)}.",
                True,
            )
            return embedded()
        fixes += f"; or install a runtime for the embedded backend ({INSTALL})"
    else:
        fixes += " (podman machine start)"
    raise BackendError(
        f"Nothing here can run a sandbox: Docker is not running at {find_endpoint().url}, nor "
        f"Podman at {find_podman().url}. {fixes}; or set DOCKER_HOST to a running engine."
    )


async def _podman(owner: str) -> Backend:
    backend = DockerBackend(find_podman, owner)
    try:
        endpoint = await backend.reach()
    except BackendError as error:
        # On macOS, and with podman-docker, it answers where Docker would.
        if _absent(error) and not find_podman().named:
            backend = DockerBackend(find_endpoint, owner)
            with suppress(BackendError):
                if (await backend.reach()).product == PODMAN:
                    return backend
        raise
    if endpoint.product != PODMAN:
        raise BackendError(
            f"What answers at {endpoint.url} ({endpoint.origin}) is not Podman. "
            "Fix CONTAINER_HOST, or use backend='docker' with DOCKER_HOST."
        )
    return backend


def _absent(error: BackendError) -> bool:
    return isinstance(error.__cause__, FileNotFoundError | ConnectionRefusedError)


def _say(text: str, fell_back: bool) -> None:
    log.info("%s", text)
    if (fell_back or _tell_always) and text not in _told:
        _told.add(text)
        with suppress(AttributeError, OSError, ValueError):  # a service may have no stderr
            sys.stderr.write(f"kernelpool: {text}\n")
