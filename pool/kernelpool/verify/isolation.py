"""The checks of what a cell can reach: the network, the file system, the host, other leases."""

from __future__ import annotations

import os
import posixpath
import re
import secrets
import select
import socket

from ..sync import Session
from ..text import count, listing
from . import probes
from .harness import PROBE_SECONDS, Harness, run_probe
from .probes import DONE
from .report import Verdict

_REFUSALS = ("EACCES", "EPERM")

# An image may well set PATH or LANG as the host does, but not one of these.
_SECRET = re.compile("TOKEN|SECRET|PASSW|CREDENTIAL|(API|ACCESS|PRIVATE)_KEY|(?<!NO)_PROXY", re.I)


def network(harness: Harness) -> Verdict:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # On another machine's loopback, that port could be someone else's.
        port = None if harness.engine.remote else listener.getsockname()[1]
        seen = harness.probe(probes.network, port)
        if select.select([listener], [], [], 0)[0]:
            return "open", "a cell connected to a listener on this host's loopback"
    if not seen["sockets"]:
        return "holds", "a cell can make no IP socket"
    if ways := sorted({*seen["interfaces"], *seen["routes"]}):
        return "open", f"the sandbox has an interface or a route: {listing(ways)}"
    tried = f"a listener on the host gave {seen['connect']}; " if port else ""
    return "holds", f"{tried}no interface or route but loopback"


def read_only_root(harness: Harness) -> Verdict:
    paths = ["/", *harness.spec.mounts.values()]
    answers = harness.probe(probes.write_mounts, harness.name, harness.folders, paths)
    promised = {path: answers.pop(path) for path in paths}
    # The engine's own mounts, such as /dev, may refuse in any way.
    written = {path: answer for path, answer in answers.items() if answer == DONE}
    return _read_only(promised | written, f"; {count(len(answers), 'other mount')} refused too")


def read_only_home(harness: Harness) -> Verdict:
    answers = harness.probe(probes.write_home, harness.name)["homes"]
    for home in list(answers):
        if any(f"{posixpath.normpath(home)}/".startswith(f"{path}/") for path in harness.folders):
            del answers[home]
    if not answers:
        return "holds", "home is in one of the capped folders, and there is no other"
    return _read_only(answers)


def _read_only(answers: dict[str, str], also: str = "") -> Verdict:
    if written := sorted(path for path, answer in answers.items() if answer == DONE):
        return "open", f"a cell can write to {listing(written)}"
    for path, answer in answers.items():
        if answer != "EROFS":
            return "open", f"{path} is not read-only; only its permissions refused ({answer})"
    return "holds", f"writing to {listing(sorted(answers))} gave EROFS{also}"


def noexec_tmp(harness: Harness) -> Verdict:
    folders = [folder.path for folder in harness.spec.tmpfs if not folder.executable]
    answers = harness.probe(probes.execute, harness.name, folders)
    also = ", nor loaded as code"
    for folder in folders:
        ran, loaded = answers[folder]
        if loaded == DONE and ran in _REFUSALS and harness.system_info["gvisor"]:
            also = " (this gVisor does let it be loaded as a library)"
        elif ran not in _REFUSALS or loaded not in _REFUSALS:
            return "open", f"in {folder}, running a file: {ran}; loading it as code: {loaded}"
    return "holds", f"a program in {listing(folders)} cannot be run{also}"


def host_environment(harness: Harness) -> Verdict:
    # The comparison is made here, and names no value: they are the user's secrets.
    inside, passed = harness.probe(probes.environment)["found"], harness.settings.env or {}
    leaked = [
        name
        for name, value in os.environ.items()
        if name == harness.canary or (value and _SECRET.search(name) and name not in passed)
        if f"{name}={value}" in inside
    ]
    if leaked:
        return "open", f"a cell can read this process's {listing(sorted(leaked))}"
    return "holds", "a cell sees neither a planted environment variable nor the host's secrets"


def leases(harness: Harness) -> Verdict:
    """Ends the shared lease, and leaves the two that looked as spares."""
    first, name = harness.session, harness.name
    marks = (name, 1 + secrets.randbelow(2**31 - 1), harness.folders)
    first.run(f"{name} = 1", timeout=PROBE_SECONDS)
    run_probe(first, probes.leave_marks, *marks, PROBE_SECONDS)

    def look(session: Session) -> list[str]:
        harness.spares.append(session)
        has_variable = session.run(name, timeout=PROBE_SECONDS).ok
        return ["a variable"] * has_variable + run_probe(session, probes.find_marks, *marks)

    if found := look(harness.pool.lease()):
        return "open", f"a lease saw what another had left: {listing(found, 9)}"
    first.close()
    if found := look(harness.pool.lease()):
        return "open", f"a lease saw what an earlier one had left: {listing(found, 9)}"
    return "holds", "no variable, file, process, socket or shared memory passed to two other leases"
