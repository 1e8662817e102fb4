"""The checks of what a cell may ask of the kernel."""

from __future__ import annotations

from ..text import listing
from . import probes
from .harness import Harness
from .probes import DONE
from .report import Verdict


def user(harness: Harness) -> Verdict:
    seen = harness.probe(probes.identity)
    if 0 in seen["uids"]:
        return "open", "cells run as root"
    if 0 in seen["gids"]:
        return "open", "cells run in root's group"
    return "holds", f"cells run as uid {seen['uids'][0]}, gid {seen['gids'][0]}"


def setuid(harness: Harness) -> Verdict:
    seen = harness.probe(probes.become_another)
    if seen["setuid"] == DONE:
        return "open", "a cell became another user"
    if not seen["no_new_privs"]:
        return "open", "no_new_privs is off, so a setuid program would gain its owner's rights"
    return "holds", f"setuid() gave {seen['setuid']}; no_new_privs disarms setuid programs"


def capabilities(harness: Harness) -> Verdict:
    seen = harness.probe(probes.capabilities)
    if seen["chown"] == DONE or seen["held"]:
        return "open", f"cells hold capabilities ({seen['held']:#x}); chown(): {seen['chown']}"
    if seen["bounding"]:
        return "open", f"cells could gain capabilities: the bounding set is {seen['bounding']:#x}"
    return "holds", f"chown() gave {seen['chown']}; none is held, and none can be gained"


def seccomp(harness: Harness) -> Verdict:
    if harness.system_info["gvisor"]:
        return "holds", "gVisor's kernel answers every system call in place of the host's"
    answers = harness.probe(probes.system_calls)
    if passed := [name for name, answer in answers.items() if answer not in ("EPERM", "ENOSYS")]:
        return "open", f"these calls reached the kernel: {listing(passed, 9)}"
    return "holds", f"the filter refused {listing(list(answers), 9)}"
