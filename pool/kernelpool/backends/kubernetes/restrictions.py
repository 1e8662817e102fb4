"""A Spec in the terms of a pod, and the error for a missing restriction. No I/O."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ...errors import BackendError
from ...kernel_image.guest.disk_usage import MARGIN
from ...spec import LABEL, UID, WORKSPACE, Spec
from ...text import one_line
from .. import policy
from . import bootstrap, bpf

#: The NetworkPolicy selects the pods that have this label with the value "sandbox".
ROLE = f"{LABEL}-role"

_LARGEST_PAGE = 64 * 1024

_FIXES = {
    "seccomp": "use x86_64 or aarch64 nodes",
    "memory": "enable the nodes' memory cgroup",
    "swap": "set the kubelet's memorySwap.swapBehavior to NoSwap",
    "cpu": "set the kubelet's cpuCFSQuota",
    "processes": "set the kubelet's podPidsLimit, and limits.pids to no less",
    "disk": "use Kubernetes 1.22+ and an image that has no VOLUME and a closed /root, and a "
    "storage class that enforces sizes",
    "noexec": "Kubernetes has no fix for it",
    "network": "leave allow_hosts out",
    "network-policy": (
        "apply deploy/kubernetes/sandboxes.yaml, with a network plugin that enforces policies"
    ),
}


def require(missing: Mapping[str, str], spec: Spec) -> None:
    """Raise if a restriction is missing and not waived. `missing` has the evidence."""
    restrictions = sorted(set(missing) - spec.waive)
    if "network-policy" in missing and missing.keys() & {"network", "seccomp"}:
        raise BackendError(
            f"Sandboxes would have a network: they can make IP sockets, and "
            f"{missing['network-policy']}. To fix it, {_FIXES['network-policy']}."
        )
    if restrictions:
        told = "; ".join(
            f"{name} ({one_line(missing[name], 120)}: {_FIXES[name]})" for name in restrictions
        )
        raise BackendError(
            f"This cluster cannot apply these restrictions: {told}. "
            f"To accept the risk, set waive={sorted({*restrictions, *spec.waive})}."
        )


def foreseen_gaps(spec: Spec) -> dict[str, str]:
    if _needs_ip_sockets(spec):
        return {"network": "allow_hosts needs IP sockets, which only the NetworkPolicy holds back"}
    return {}


def reported_gaps(answer: Mapping[str, Any]) -> dict[str, str]:
    """From a sandbox's answer to `confinement`."""
    missing = answer.get("missing")
    if not isinstance(missing, dict) or not missing.keys() <= _FIXES.keys():
        raise BackendError(
            "A sandbox gave no report on its restrictions. Check the image's `python`."
        )
    return {name: one_line(str(evidence), 120) for name, evidence in missing.items()}


def _needs_ip_sockets(spec: Spec) -> bool:
    # Cells reach the allowed hosts by way of a proxy on the sandbox's loopback.
    return spec.packages


def confinement(spec: Spec) -> bytes:
    """Has a pod apply its other restrictions, and then run the Spec's command."""
    return bootstrap.order(
        "confine",
        command=spec.command,
        limits={n: getattr(spec.limits, n) for n in ("memory", "cpus", "pids", "open_files")},
        folders={f.path: {"size": f.size, "executable": f.executable} for f in spec.tmpfs},
        volume=spec.volume
        and {
            "path": WORKSPACE,
            "file_size": policy.rlimits(spec, gvisor=False)["fsize"],
            # An emptyDir shows the node's disk. The kubelet enforces its limit, by eviction.
            "size": spec.limits.disk if spec.volume.kind == "claim" else None,
        },
        filters=bpf.filters(ip_sockets=_needs_ip_sockets(spec)),
    )


def pod_spec(spec: Spec) -> dict[str, Any]:
    limits = spec.limits
    folders = {folder.path[1:].replace("/", "-"): folder for folder in spec.tmpfs}
    container: dict[str, Any] = {
        "name": "sandbox",
        "image": spec.image,
        "command": bootstrap.RECEIVER,
        "workingDir": WORKSPACE,
        # This file is on the node's disk, has no cap, and is copied into the pod's status. It
        # cannot be turned off, so it goes into a folder that a cell cannot enter.
        "terminationMessagePath": "/root/termination-log",
        "resources": {
            "limits": {"memory": str(limits.memory), "cpu": _millicores(limits.cpus)},
            # A sandbox is idle for most of its life.
            "requests": {"memory": str(limits.memory // 2), "cpu": _millicores(limits.cpus / 20)},
        },
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
        "volumeMounts": [{"name": name, "mountPath": f.path} for name, f in folders.items()],
    }
    pod: dict[str, Any] = {
        "containers": [container],
        "volumes": [
            {"name": name, "emptyDir": {"medium": "Memory", "sizeLimit": _whole_pages(f.size)}}
            for name, f in folders.items()
        ],
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": UID,
            "runAsGroup": UID,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # Else the cluster's name server and search domains would be written into the pod.
        "dnsPolicy": "None",
        "dnsConfig": {"nameservers": ["127.0.0.1"]},
        "restartPolicy": "Never",
        # A deletion frees the quota at once, and does not wait for a node that is lost.
        "terminationGracePeriodSeconds": 0,
        "runtimeClassName": spec.runtime,
        "nodeSelector": dict(spec.node_selector),
        "imagePullSecrets": [{"name": name} for name in spec.pull_secrets],
    }
    if spec.volume:
        source: dict[str, Any] = {"persistentVolumeClaim": {"claimName": spec.volume.source}}
        if spec.volume.kind == "node":
            # Well past the cap, which the supervisor keeps: an eviction loses the files.
            source = {"emptyDir": {"sizeLimit": str(limits.workspace + 2 * MARGIN)}}
            container["resources"]["requests"]["ephemeral-storage"] = str(limits.workspace // 2)
        else:
            # Without the policy, each handover would change the group of every file.
            pod["securityContext"] |= {"fsGroup": UID, "fsGroupChangePolicy": "OnRootMismatch"}
        pod["volumes"].append({"name": "workspace", **source})
        container["volumeMounts"].append({"name": "workspace", "mountPath": WORKSPACE})
    return pod


def _whole_pages(size: int) -> str:
    # A tmpfs rounds its size up, and the kubelet evicts a pod that uses more than was asked for.
    return str(size + -size % _LARGEST_PAGE)


def _millicores(cpus: float) -> str:
    return f"{math.ceil(round(cpus * 1000, 3))}m"
