"""Which cluster, and as whom: from a kubeconfig, or from the pod that this process runs in."""

from __future__ import annotations

import asyncio
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...errors import BackendError
from ...tasks import within
from ...text import one_line
from ..threads import in_daemon_thread

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_PLUGIN_SECONDS = 60


@dataclass(frozen=True)
class Credentials:
    server: str
    namespace: str
    headers: dict[str, str] = field(repr=False)
    transport: dict[str, Any] = field(repr=False)  # arguments of an aiohttp request


async def load_credentials() -> Credentials:
    # The library takes a second to import, and blocks while it reads its files.
    return await in_daemon_thread(_find)


def _find() -> Credentials:
    source = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    has_file = any(os.path.exists(os.path.expanduser(path)) for path in source.split(os.pathsep))
    # A KUBECONFIG that names no file is a mistake, and must not lead to another cluster.
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and not os.environ.get("KUBECONFIG")
    if not has_file and not in_pod:
        raise BackendError(
            f"No cluster is configured: there is no {source}. Set KUBECONFIG, or run in a pod."
        )
    try:
        return asyncio.run(within(_load(source if has_file else None), _PLUGIN_SECONDS))
    except Exception as error:  # a malformed file or a failed plugin raises almost anything
        what = source if has_file else "this pod's service account"
        raise BackendError(
            f"Cannot use {what}: {_cause(error)}. Check that `kubectl get pods` works with it."
        ) from None


def _cause(error: Exception) -> str:
    # A YAML error quotes the line, which may hold a token.
    if mark := getattr(error, "problem_mark", None):
        return f"line {mark.line + 1} is not YAML"
    return one_line(str(error).partition("\n")[0] or type(error).__name__).rstrip(".")


async def _load(kubeconfig: str | None) -> Credentials:
    from kubernetes_asyncio import client, config

    found: Any = client.Configuration()
    if kubeconfig:
        loader: Any = await config.load_kube_config(kubeconfig, None, found, persist_config=False)
        namespace = loader.current_context["context"].get("namespace") or "default"
    else:
        config.load_incluster_config(found, try_refresh_token=False)
        namespace = _OWN_NAMESPACE.read_text().strip()
    if not str(found.host).startswith(("https://", "http://")):
        raise ValueError("its server is not an https:// address")

    tls = ssl.create_default_context(cafile=found.ssl_ca_cert)
    # Python 3.13 is stricter than kubectl, and rejects the authorities of many older clusters.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if found.cert_file:
        tls.load_cert_chain(found.cert_file, found.key_file)
    if not found.verify_ssl:
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    token = found.api_key.get("BearerToken")
    return Credentials(
        found.host.rstrip("/"),
        namespace,
        {"Authorization": token.strip()} if token else {},
        {"ssl": tls, "server_hostname": found.tls_server_name, "proxy": found.proxy},
    )
