"""What a build asks of the Docker engine, with its failures put into words."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import docker
import docker.errors
import docker.types
import docker.utils
import requests
import urllib3

from .. import platforms
from ..errors import BackendError
from ..text import one_line
from .credentials import Login, login_for
from .recipe import STEP_MARK, Recipe, install_command
from .target import PROBE, Target

FAULTS = (docker.errors.DockerException, requests.RequestException, urllib3.exceptions.HTTPError)
_PROBE_SECONDS = 60
_UNAUTHORIZED = re.compile(r"(?i)authoriz|authenticat|denied|forbidden|expired|password|\b40[13]\b")


class PullFailed(BackendError):
    """The engine is well, but got no image from the registry. The message is the bare cause."""


def image_id(client: docker.APIClient, name: str, platform: str | None = None) -> str | None:
    """None if the engine lacks it, or would run it as another platform."""
    with _translated(f"look up the image {name}"):
        try:
            found = _inspect(client, name)
        except docker.errors.NotFound:
            return None
    return str(found["Id"]) if platform in (None, platforms.of_image(found)) else None


def own_platform(client: docker.APIClient) -> str:
    with _translated("describe itself"):
        return platforms.of_machine(client.info()["Architecture"])


def pull(
    client: docker.APIClient,
    name: str,
    platform: str | None = None,
    report: Callable[[str], None] = lambda progress: None,
) -> str:
    """Returns the image's id. A login that is broken or has expired keeps no public image away."""
    login = login_for(name)
    with _translated(f"pull {name}"):
        refusal = _try_pull(client, name, platform, login, report)
        if refusal and login.credentials and _UNAUTHORIZED.search(refusal):
            refusal = _try_pull(client, name, platform, Login(), report) and refusal
        if refusal:
            raise PullFailed(login.explain(refusal))
        return str(_inspect(client, name)["Id"])


def _try_pull(
    client: docker.APIClient,
    name: str,
    platform: str | None,
    login: Login,
    report: Callable[[str], None],
) -> str | None:
    received: dict[str, int] = {}
    # Not an empty login, which would keep Podman from using that of `podman login`.
    auth = login.credentials or None
    try:
        for event in client.pull(
            name, stream=True, decode=True, platform=platform, auth_config=auth
        ):
            if failure := error_in(event):
                return failure
            if event.get("status") == "Downloading":
                received[event["id"]] = event.get("progressDetail", {}).get("current", 0)
                report(f"{sum(received.values()) / 1e6:.0f} MB")
    except docker.errors.DockerException as error:
        return cause(error)
    return None


def error_in(event: Mapping[str, Any]) -> str | None:
    """Of one message in a stream of progress. Docker has deprecated "error" for "errorDetail"."""
    detail = event.get("errorDetail") or {}
    text = detail.get("message") or event.get("error") or detail
    return _one_line(str(text)) if text else None


def import_filesystem(client: docker.APIClient, archive: Path) -> str:
    """Make an image with no tag, which the engine removes along with the last one built on it."""
    with _translated("import the base"), archive.open("rb") as file:
        reply = client.import_image_from_data(
            file, changes=["ENV PATH=/usr/local/bin:/usr/bin:/bin"]
        )
    last = json.loads(reply.splitlines()[-1])
    if failure := error_in(last):
        raise BackendError(
            f"The engine could not import the base: {failure}. "
            "Check its free space (`docker system df`)."
        )
    return str(last["status"])


def probe(client: docker.APIClient, image: str, platform: str, name: str) -> Target | None:
    """Ask the base's own interpreter what it is. None if it does not come for that platform."""
    causes = []
    for python in ("python", "python3"):
        with _translated(f"run the base {name}"):
            try:
                container = client.create_container(
                    image,
                    platform=platform,
                    entrypoint=[python, "-c", PROBE],
                    user="0:0",
                    network_disabled=True,
                    use_config_proxy=False,
                    host_config=client.create_host_config(
                        network_mode="none",
                        cap_drop=["ALL"],
                        # The engine's default driver may keep no log to read back.
                        log_config=docker.types.LogConfig(type="json-file"),
                    ),
                )["Id"]
            except docker.errors.NotFound:  # the image itself was there a moment ago
                return None
            try:
                client.start(container)
                if client.wait(container, timeout=_PROBE_SECONDS)["StatusCode"] == 0:
                    output = client.logs(container, stderr=False).decode(errors="replace")
                    return Target.from_probe(output, name)
                causes.append(_one_line(client.logs(container).decode(errors="replace")[-300:]))
            except docker.errors.APIError as error:
                causes.append(cause(error))
            finally:
                client.remove_container(container, force=True, v=True)
    why = next((each for each in causes if "not found in $PATH" not in each), "none on its PATH")
    if "exec format error" in why.lower():
        raise BackendError(
            f"The engine cannot run the base {name} as {platform} ({why}). Install an emulator "
            "on its machine (on Debian or Ubuntu, qemu-user-static), or build on such a machine."
        )
    raise BackendError(
        f"The base {name} has no Python that runs ({why}). "
        "Choose a base with CPython 3.10 or later."
    )


def build(
    client: docker.APIClient,
    base: str,
    platform: str,
    python: str,
    recipe: Recipe,
    context: Path,
    tag: str,
    on_step: Callable[[str], None],
) -> None:
    """Do what the Dockerfile says. The engine's own builder would keep the wheels in a layer."""
    with (
        _translated("build the image"),
        _without_timeout(client),
        _idle_container(client, base, platform, python, recipe) as container,
    ):
        with context.open("rb") as file:
            client.put_archive(container, "/", file)
        process = client.exec_create(container, install_command(python))["Id"]
        recent: deque[str] = deque(maxlen=3)
        for line in _lines(client.exec_start(process, stream=True)):
            if line.startswith(STEP_MARK):
                on_step(line.removeprefix(STEP_MARK))
            elif line:
                recent.append(line)
        if (status := client.exec_inspect(process)["ExitCode"]) != 0:
            raise BackendError(
                f"The image did not build: {' '.join([*recent, f'(exit code {status})'])}. Check "
                "the engine's free space (`docker system df`), and any base or packages that you "
                "chose."
            )
        repository, version = docker.utils.parse_repository_tag(tag)
        client.commit(container, repository, version, pause=False, changes=recipe.settings)


@contextmanager
def _idle_container(
    client: docker.APIClient, base: str, platform: str, python: str, recipe: Recipe
) -> Iterator[str]:
    """It waits for the end of its input, so the engine removes it even if this process dies."""
    container = client.create_container(
        base,
        platform=platform,
        entrypoint=[""],
        command=[python, "-I", "-S", "-B", "-c", "import os; os.read(0, 1)"],
        user="0:0",
        environment=recipe.environment,
        labels=recipe.labels,
        stdin_open=True,
        use_config_proxy=False,
        host_config=client.create_host_config(network_mode="none", auto_remove=True),
    )["Id"]
    try:
        with closing(client.attach_socket(container, {"stdin": 1, "stream": 1})):
            client.start(container)
            yield container
    finally:
        # The engine may be removing it already.
        with suppress(*FAULTS):
            client.remove_container(container, force=True, v=True)
        with suppress(*FAULTS):
            client.wait(container, timeout=_PROBE_SECONDS, condition="removed")


@contextmanager
def _without_timeout(client: docker.APIClient) -> Iterator[None]:
    """The engine is silent while it saves a gigabyte."""
    timeout, client.timeout = client.timeout, None  # type: ignore[assignment]
    try:
        yield
    finally:
        client.timeout = timeout


def add_tag(client: docker.APIClient, image: str, tag: str) -> None:
    repository, version = docker.utils.parse_repository_tag(tag)
    with _translated(f"tag the image as {tag}"):
        client.tag(image, repository, version)


def discard(client: docker.APIClient, image: str) -> None:
    """Remove an image of a failed build, without hiding why the build failed."""
    with suppress(*FAULTS):
        client.remove_image(image, noprune=True)


def _inspect(client: docker.APIClient, name: str) -> Any:
    return client.inspect_image(name)  # type: ignore[no-untyped-call]


def _lines(chunks: Iterable[bytes]) -> Iterator[str]:
    partial = b""
    for chunk in chunks:
        *lines, partial = (partial + chunk).split(b"\n")
        yield from (line.decode(errors="replace").strip() for line in lines)


@contextmanager
def _translated(action: str) -> Iterator[None]:
    try:
        yield
    except FAULTS as error:
        raise BackendError(
            f"The engine could not {action}: {cause(error)}. Check that `docker info` works."
        ) from error


def cause(error: BaseException) -> str:
    return _one_line(str(getattr(error, "explanation", None) or error))


def _one_line(text: str) -> str:
    return one_line(text, 1000).rstrip(".")
