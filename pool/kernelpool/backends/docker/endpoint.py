"""Which daemon the `docker` command would use, and what to say when it is out of reach."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import ssl
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ...errors import BackendError

DOCKER, PODMAN = "Docker", "Podman"

_DEFAULT_SOCKET = "/var/run/docker.sock"
_PODMAN_SOCKET = "/run/podman/podman.sock"
_UNNAMED = "the default"


@dataclass(frozen=True)
class Tls:
    verify: bool
    authority: str | None
    identity: tuple[str, str] | None  # the certificate's file, and the key's

    @classmethod
    def from_folder(cls, folder: Path, verify: bool) -> Tls:
        authority, certificate, key = (folder / f"{name}.pem" for name in ("ca", "cert", "key"))
        return cls(
            verify,
            str(authority) if authority.exists() else None,
            (str(certificate), str(key)) if certificate.exists() and key.exists() else None,
        )

    def context(self) -> ssl.SSLContext:
        # Not create_default_context: from Python 3.13 it is stricter about home-made certificates
        # than the `docker` command is.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if not self.verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif self.authority:
            context.load_verify_locations(self.authority)
        else:
            context.load_default_certs()
        if self.identity:
            context.load_cert_chain(*self.identity)
        return context


@dataclass(frozen=True)
class Endpoint:
    """A socket's `path`, or else a `host` and `port`."""

    origin: str  # the setting that chose it, for messages
    path: str | None = None
    host: str = ""
    port: int = 0
    tls: Tls | None = None
    product: str = DOCKER  # as far as is known

    @property
    def named(self) -> bool:
        """Whether the user chose it."""
        return self.origin != _UNNAMED or self.remote

    @property
    def authority(self) -> str:
        if self.path:
            return "docker"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def url(self) -> str:
        return f"unix://{self.path}" if self.path else f"tcp://{self.authority}"

    @property
    def remote(self) -> bool:
        # A port on loopback counts too: it is most often a tunnel.
        return self.path is None

    def explain(self, error: BaseException) -> str:
        """One line on a failure to talk to this daemon: the cause and the fix."""
        where = f"{self.url} ({self.origin})"
        if self.product == PODMAN:
            return _explain_podman(where, error)
        if isinstance(error, PermissionError) and self.path:
            return (
                f"No permission to use Docker's socket at {where}. Join the docker group "
                "(sudo usermod -aG docker $USER) and log in again, or use rootless Docker."
            )
        if isinstance(error, FileNotFoundError | ConnectionRefusedError):
            return (
                f"Docker is not running at {where}. Start or install Docker, "
                "or set DOCKER_HOST to a running engine."
            )
        if isinstance(error, TimeoutError):
            return f"Docker at {where} does not answer. Check `docker info`, or restart Docker."
        detail = " ".join(str(error).split())[:300]
        if isinstance(error, ssl.SSLError):
            return (
                f"TLS with Docker at {where} failed: {detail}. Check ca.pem, cert.pem and key.pem "
                "in DOCKER_CERT_PATH or the context."
            )
        return f"Cannot talk to Docker at {where}: {detail}. Check `docker info`."


def _explain_podman(where: str, error: BaseException) -> str:
    if isinstance(error, FileNotFoundError | ConnectionRefusedError):
        start = "podman machine start"
        if sys.platform == "linux":
            start = f"systemctl {'--user ' * bool(os.getuid())}enable --now podman.socket"
        return (
            f"Podman's service is not running at {where}. Start it ({start}), "
            "or set CONTAINER_HOST."
        )
    if isinstance(error, PermissionError):
        return (
            f"No permission to use Podman's socket at {where}. "
            "Use your own (systemctl --user enable --now podman.socket)."
        )
    detail = " ".join(str(error).split())[:300] or "it does not answer"
    return f"Cannot talk to Podman at {where}: {detail}. Check `podman --remote info`."


def find_podman() -> Endpoint:
    """CONTAINER_HOST, else this user's own service."""
    if url := os.environ.get("CONTAINER_HOST", "").strip():
        if not url.startswith(("unix://", "tcp://")):
            raise BackendError(
                f"The Podman address {url!r} (from CONTAINER_HOST) cannot be used. "
                "Set CONTAINER_HOST to unix:///PATH or tcp://HOST:PORT."
            )
        return replace(_parse(url, "from CONTAINER_HOST", None), product=PODMAN)
    path = _PODMAN_SOCKET
    if sys.platform == "linux" and (uid := os.geteuid()):
        path = f"{os.environ.get('XDG_RUNTIME_DIR') or f'/run/user/{uid}'}/podman/podman.sock"
    elif sys.platform == "darwin":
        path = _machine_socket() or path
    return Endpoint(_UNNAMED, path=path, product=PODMAN)


def _machine_socket() -> str | None:
    """Of the running `podman machine`, or else the default one. Its place varies by version."""
    # A program that a desktop application starts has neither installer's folder on its PATH.
    folders = f"{os.environ.get('PATH', '')}:/opt/podman/bin:/opt/homebrew/bin:/usr/local/bin"
    if not (podman := shutil.which("podman", path=folders)):
        return None

    def ask(*arguments: str) -> Any:
        command = [podman, "machine", *arguments]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10)
        return json.loads(done.stdout)

    try:
        running = [each["Name"] for each in ask("list", "--format", "json") if each["Running"]]
        return str(ask("inspect", *running[:1])[0]["ConnectionInfo"]["PodmanSocket"]["Path"])
    except (OSError, subprocess.TimeoutExpired, ValueError, LookupError, TypeError):
        return None


def find_endpoint() -> Endpoint:
    """DOCKER_HOST, else DOCKER_CONTEXT, else the current context, else the usual socket."""
    env = os.environ
    config = Path(env.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))
    if not env.get("DOCKER_HOST"):
        name = env.get("DOCKER_CONTEXT") or _current_context(config)
        if name and name != "default":
            return _from_context(config, name)
    tls = None
    if env.get("DOCKER_TLS_VERIFY") or env.get("DOCKER_TLS"):
        folder = Path(env.get("DOCKER_CERT_PATH") or config)
        tls = Tls.from_folder(folder, verify=bool(env.get("DOCKER_TLS_VERIFY")))
    if url := env.get("DOCKER_HOST"):
        return _parse(url, "from DOCKER_HOST", tls)
    return _parse("tcp://" if tls else "unix://", _UNNAMED, tls)


def _current_context(config: Path) -> str | None:
    try:
        return str(json.loads((config / "config.json").read_bytes())["currentContext"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _from_context(config: Path, name: str) -> Endpoint:
    digest = hashlib.sha256(os.fsencode(name)).hexdigest()
    meta = config / "contexts" / "meta" / digest / "meta.json"
    try:
        entry: dict[str, Any] = json.loads(meta.read_bytes())["Endpoints"]["docker"]
        url = str(entry["Host"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        fault = "does not exist" if isinstance(error, FileNotFoundError) else "cannot be read"
        raise BackendError(
            f"The Docker context {name!r} {fault}. Pick one from `docker context ls`, "
            "with `docker context use` or DOCKER_CONTEXT."
        ) from None
    folder = config / "contexts" / "tls" / digest / "docker"
    tls = Tls.from_folder(folder, verify=not entry.get("SkipTLSVerify"))
    wanted = tls.authority or tls.identity or not tls.verify
    return _parse(url, f"from the context {name!r}", tls if wanted else None)


def _parse(url: str, origin: str, tls: Tls | None) -> Endpoint:
    url = url.strip()
    scheme, separator, rest = url.partition("://")
    if not separator:
        scheme, rest = "tcp", url
    if scheme == "unix":
        return Endpoint(origin, path=os.path.abspath(rest or _DEFAULT_SOCKET))
    if scheme == "ssh":
        raise BackendError(
            f"Docker is set to an ssh:// address ({origin}), which kernelpool does not support. "
            "Set DOCKER_HOST to tcp://HOST:2376 with TLS, or run kernelpool on that machine."
        )
    try:
        parts = urlsplit(f"//{rest}")
        if scheme == "tcp" and not parts.path.strip("/") and parts.username is None:
            host = (parts.hostname or "localhost").encode("idna").decode()
            return Endpoint(origin, host=host, port=parts.port or (2376 if tls else 2375), tls=tls)
    except ValueError:
        pass
    raise BackendError(
        f"The Docker address {url!r} ({origin}) cannot be used. "
        "Set DOCKER_HOST to unix:///PATH or tcp://HOST:PORT."
    )
