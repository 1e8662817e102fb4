"""Where Podman's Docker-compatible API differs from Docker's.

It ignores what it does not know, so each difference here would otherwise weaken isolation.
"""

from __future__ import annotations

import dataclasses
import json
import sys
from collections.abc import Mapping
from typing import Any

from ...errors import BackendError
from ...spec import Spec
from ..profiles import SECCOMP_FILE
from .host import Host

_PERIOD = 100_000
_CONTROLLERS = {"memory": "memory", "swap": "memory", "cpu": "cpu", "processes": "pids"}
_SETTINGS = {"memory": "Memory", "swap": "MemorySwap", "processes": "PidsLimit"}
# Beside a read-only root, Podman mounts a writable tmpfs with no cap on each of these.
_EXTRA_TMPFS = ("/run", "/var/tmp")
# It refuses these options of a tmpfs.
_UNKNOWN_OPTIONS = ("uid=", "gid=", "nr_inodes=")
# It passes these on from its own environment, passwords and all.
_PROXIES = [f"{kind}_proxy" for kind in ("http", "https", "ftp", "no")]
# Before 5.5, a rootless service ignores Ulimits. So the container's first program sets them.
_SET_RLIMITS = """\
import json, os, resource, sys
for name, most in json.loads(sys.argv[1]).items():
    which = getattr(resource, "RLIMIT_" + name.upper())
    hard = resource.getrlimit(which)[1]
    resource.setrlimit(which, (most if hard < 0 else min(most, hard),) * 2)
os.execvp(sys.argv[2], sys.argv[2:])
"""
# Under AppArmor 4, crun adds its own label to a container's, which the default profile then takes
# for a stranger's. This prints something if so.
_TRY_SIGNAL = """\
import os, signal
if os.fork(): os.wait()
else:
    try: os.kill(os.getppid(), signal.SIGCONT)
    except PermissionError: print("denied")
"""
TRY_SIGNAL = ("python", "-I", "-S", "-c", _TRY_SIGNAL)
SIGNALS_DENIED = (
    "Podman's default AppArmor profile denies signals inside a sandbox, so interrupting a cell or "
    "stopping a command will fail. Load kernelpool's profile: `kernelpool apparmor --help`."
)


def correct_host(host: Host, own_info: Mapping[str, Any], spec: Spec) -> Host:
    """`own_info` is from Podman's own API, which knows what a user with no root was given."""
    facts = own_info["host"]
    default = facts["ociRuntime"]["name"]
    if spec.runtime not in (None, default):
        raise BackendError(
            f"Podman runs every container of this API with {default}, not {spec.runtime}. Set "
            f'runtime = "{spec.runtime}" in containers.conf, and restart its service.'
        )
    for path in (*spec.mounts, *spec.mounts.values()):
        if "," in path or '"' in path:
            raise BackendError(
                f"Podman would misread the comma or quote in the mount {path!r}. Use another name."
            )
    controllers = facts.get("cgroupControllers") or ()
    managed = (facts["cgroupVersion"], facts["cgroupManager"]) == ("v2", "systemd")
    rootless = facts["security"]["rootless"]
    if rootless and not managed:
        controllers = ()
    lacks = {name for name, controller in _CONTROLLERS.items() if controller not in controllers}
    # The compatible API looks only for cgroup v1's files, so on v2 it denies having any limit.
    lacks |= host.lacks - set(_CONTROLLERS) if facts["cgroupVersion"] == "v2" else host.lacks
    return dataclasses.replace(
        host,
        lacks=frozenset(lacks),
        cgroup=facts["cgroupVersion"] if controllers else "none",
        user_namespace="rootless" if rootless else host.user_namespace,
        apparmor=host.apparmor and not rootless,  # it lists AppArmor even where it applies none
        cpu_shares=False,  # it cannot raise a share through this API, so none is lowered
        podman=True,
    )


def dropped_restrictions(config: Mapping[str, Any], created: Mapping[str, Any]) -> set[str]:
    """What a container lacks of its `config`. Podman's warnings go only to its own log."""
    asked, given = config["HostConfig"], created["HostConfig"]
    return {name for name, key in _SETTINGS.items() if key in asked and not given.get(key)}


def adapt(config: dict[str, Any], spec: Spec, host: Host) -> dict[str, Any]:
    """Change the body of a `create` request for Docker into one for Podman."""
    settings = config["HostConfig"]
    # It takes the path of a profile, where Docker takes the text.
    settings["SecurityOpt"] = [
        f"seccomp={SECCOMP_FILE.resolve()}" if option.startswith("seccomp=") else option
        for option in settings["SecurityOpt"]
    ]
    if cpus := settings.pop("NanoCpus", 0) / 1e9:
        settings |= {"CpuPeriod": _PERIOD, "CpuQuota": round(cpus * _PERIOD)}
    # On cgroup v2 the runtime fails on a limit whose controller is missing.
    for name in host.lacks.intersection(_SETTINGS):
        del settings[_SETTINGS[name]]
    if host.user_namespace == "rootless":
        rlimits = json.dumps({each["Name"]: each["Hard"] for each in settings.pop("Ulimits")})
        config["Entrypoint"][:0] = ["python", "-I", "-S", "-c", _SET_RLIMITS, rlimits]
    elif sys.platform == "linux" and all(each["Name"] != "nproc" for each in settings["Ulimits"]):
        import resource

        # Its own choice is so high that it fails where root may not raise a limit.
        if (most := resource.getrlimit(resource.RLIMIT_NPROC)[1]) > 0:
            settings["Ulimits"].append({"Name": "nproc", "Soft": most, "Hard": most})
    for path, options in settings["Tmpfs"].items():
        kept = [each for each in options.split(",") if not each.startswith(_UNKNOWN_OPTIONS)]
        # "U" gives it to the container's user.
        settings["Tmpfs"][path] = ",".join([*kept, "notmpcopyup", *["U"] * ("uid=" in options)])
    for path in set(_EXTRA_TMPFS) - set(spec.mounts.values()):
        settings["Tmpfs"][path] = "rw,noexec,nosuid,nodev,size=4096,mode=555,notmpcopyup"
    config["UnsetEnv"] = [*_PROXIES, *map(str.upper, _PROXIES)]
    return config
