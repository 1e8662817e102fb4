"""Opens a pool with the user's settings, and runs every check on it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Callable, Iterator

from ..backends.profiles import APPARMOR_NAME
from ..config import Options
from ..kernel.launch import START_SECONDS
from ..limits import MIB, Limits
from ..sync import Pool
from ..text import one_line
from . import isolation, privileges, resources
from .harness import Harness, Unproven
from .report import Finding, Report, Verdict

Check = Callable[[Harness], Verdict]

#: A restriction that `waive` can name has that name here, and "noexec" has its folder too.
#: From "leases" on, the shared lease is gone.
CHECKS: dict[str, Check] = {
    "network": isolation.network,
    "read-only root": isolation.read_only_root,
    "read-only home": isolation.read_only_home,
    "noexec /tmp": isolation.noexec_tmp,
    "uid": privileges.user,
    "setuid": privileges.setuid,
    "capabilities": privileges.capabilities,
    "seccomp": privileges.seccomp,
    "host variables": isolation.host_environment,
    "open files": resources.open_files,
    "disk": resources.disk,
    "processes": resources.processes,
    "cpu": resources.cpu,
    "leases": isolation.leases,
    "deadline": resources.deadline,
    "memory": resources.memory,
    "swap": resources.swap,
}

_DISK_TO_FILL = 64 * MIB

# What an answer of the wrong shape raises in a check.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


def verify(options: Options, on_check: Callable[[str], object] = lambda name: None) -> Report:
    with _canary() as canary, Pool(**_for_testing(options)) as pool:
        harness = Harness(pool, canary)
        host = _host(harness)
        restrictions = []
        for name, check in CHECKS.items():
            on_check(name)
            restrictions.append(_find(harness, name, check))
    return Report(restrictions, host, list(_advice(host)))


def _for_testing(options: Options) -> Options:
    """The user's settings, but for those that isolate nothing and could hinder a check."""
    limits = options.get("limits") or Limits()
    # A cap works alike at any size. But `setup` may need the room, and a claim has a least size.
    if limits.disk and not (options.get("setup") or options.get("storage_class")):
        limits = dataclasses.replace(limits, disk=min(limits.disk, _DISK_TO_FILL))
    return {
        **options,
        "warm": 1,
        "max_sessions": 3,
        "lease_timeout": 2 * START_SECONDS,
        "idle_timeout": None,
        "max_lifetime": None,
        "limits": dataclasses.replace(limits, output=MIB),
    }


@contextlib.contextmanager
def _canary() -> Iterator[str]:
    name = f"CANARY_{secrets.token_hex(4).upper()}"
    os.environ[name] = secrets.token_hex(8)
    try:
        yield name
    finally:
        del os.environ[name]


def _find(harness: Harness, name: str, check: Check) -> Finding:
    try:
        state, evidence = check(harness)
    except Unproven as why:
        state, evidence = "unproven", str(why)
    except _MALFORMED as error:
        state, evidence = "unproven", f"the sandbox's answer made no sense: {error!r}"
    if name.removesuffix(" /tmp") in harness.spec.waive:
        if state == "holds":
            evidence = f"waived, but {evidence}"
        else:
            state = "waived"
    return Finding(name, state, one_line(evidence, 300))


def _host(harness: Harness) -> dict[str, str]:
    """What the engine says of itself, and what a sandbox sees of it."""
    facts = dict(harness.engine.facts)
    if harness.disk_cap:
        facts["disk cap"] = harness.disk_cap
    with contextlib.suppress(Unproven, *_MALFORMED):
        seen = harness.system_info
        facts["gvisor"] = "yes" if seen["gvisor"] else "no"
        if not seen["gvisor"]:
            facts["kernel"] = seen["kernel"]
        if seen["apparmor"].startswith(f"{APPARMOR_NAME} ("):  # with its mode
            facts["apparmor"] = seen["apparmor"]
    return {name: one_line(str(value)) for name, value in facts.items()}


def _advice(host: dict[str, str]) -> Iterator[str]:
    if host.get("gvisor") == "yes":
        return
    apparmor = host.get("apparmor", "none")
    if apparmor not in ("none", APPARMOR_NAME, f"{APPARMOR_NAME} (enforce)"):
        yield "This host has AppArmor. `kernelpool apparmor --help` tells how to load the profile."
    if host.get("user namespace") == "none":
        yield "With userns-remap or a rootless engine, a sandbox's root would not be the host's."
    yield "Sandboxes share the host's kernel. With gVisor (--runtime runsc) they would not."
