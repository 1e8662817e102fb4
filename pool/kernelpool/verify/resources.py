"""The checks of what a cell can use up."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..kernel import Death
from ..kernel_image.guest.disk_usage import MARGIN
from ..limits import KIB, MIB, format_size
from ..session import notices
from ..spec import WORKSPACE
from . import probes
from .harness import PROBE_SECONDS, Harness, Unproven, failure
from .probes import DONE
from .report import Verdict

SPIN_SECONDS = 1.0
MOST_FORKS = 2048
DEADLINE_SECONDS = 0.5
STUBBORN_SECONDS = 30

_HOG = """\
import mmap
held = mmap.mmap(-1, {size}, mmap.MAP_PRIVATE)
for page in range(0, {size}, mmap.PAGESIZE):
    held[page] = 1
held.close()
"""

_STUBBORN = """\
import signal, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
time.sleep({seconds})
"""


def _by_setting(
    harness: Harness, restriction: str, limit: float, why: str, show: Callable[[int], str] = str
) -> Verdict:
    """For a limit that could not be reached, or not safely."""
    setting = harness.system_info["settings"].get(restriction)
    if setting is None:
        raise Unproven(f"{why}, and the sandbox cannot read the setting")
    if setting > limit * 1.01:
        return "open", "the sandbox has no such limit, or a higher one"
    return "holds", f"the limit is set to {show(setting)}; {why}"


def memory(harness: Harness) -> Verdict:
    limit = harness.limits.memory
    size = limit + 16 * MIB
    if not harness.can_spare(size):
        why = f"the host cannot spare {format_size(size)} to test it"
        return _by_setting(harness, "memory", limit, why, format_size)
    result = harness.run_fatal(_HOG.format(size=size), PROBE_SECONDS)
    if result.ok:
        return "open", f"a cell held {format_size(size)}; the limit is {format_size(limit)}"
    at_the_limit, _ = notices.death_of(Death("oom"), harness.limits)
    if result.status != "oom" or at_the_limit not in (result.notice or ""):
        raise failure(result)
    return "holds", f"a cell that went for {format_size(size)} ended as oom at {format_size(limit)}"


def swap(harness: Harness) -> Verdict:
    seen = harness.system_info
    if seen["gvisor"]:
        return "holds", "covered by the memory check, which swap would let pass under gVisor"
    if seen["settings"].get("swap") == 0:
        return "holds", "the cgroup allows none beyond the memory limit"
    if seen["host_swap"]:
        return "open", f"the sandbox may use the host's {format_size(seen['host_swap'])} of swap"
    return "holds", "the host has no swap"


def cpu(harness: Harness) -> Verdict:
    limit = harness.limits.cpus
    if limit >= harness.engine.cpus:
        return "holds", f"the limit, {limit:g}, is no lower than the engine's number of CPUs"
    spinners = min(math.floor(limit * 1.5) + 1, harness.limits.pids // 4)
    used = harness.probe(probes.spin, spinners, SPIN_SECONDS, harness.system_info["gvisor"])
    seen = f"busy processes got {used:.2f} CPUs; the limit is {limit:g}"
    # The limit is a quota for each tenth of a second, and a spin can touch eleven of them.
    if used > limit * 1.2 + 0.02:
        return "open", seen
    # Other work on the host holds a spin back just as a limit does, so ask the cgroup too.
    if "cpu" in harness.system_info["settings"] or used < limit * 0.7 or spinners <= limit:
        why = f"busy processes got {used:.2f} CPUs"
        return _by_setting(harness, "cpu", limit, why, "{:g}".format)
    return "holds", seen


def processes(harness: Harness) -> Verdict:
    limit = harness.limits.pids
    each = 4 * MIB if harness.system_info["gvisor"] else 512 * KIB
    if limit > min(MOST_FORKS, harness.limits.memory // each):
        return _by_setting(harness, "processes", limit, "that is too many to start as a test")
    # With those that already run, this many children are just too many.
    seen = harness.probe(probes.fork, limit)
    if seen["answer"] == DONE:
        return "open", f"a cell started {limit} more processes; the limit is {limit} in all"
    if seen["answer"] != "EAGAIN":
        raise Unproven(f"fork() gave {seen['answer']} after {seen['count']} children")
    return "holds", f"fork() gave EAGAIN after {seen['count']} children; the limit is {limit}"


def open_files(harness: Harness) -> Verdict:
    limit = harness.limits.open_files
    seen = harness.probe(probes.open_files, limit + 1)
    if seen["answer"] == DONE:
        return "open", f"a process held {seen['count']} files; the limit is {limit}"
    if seen["answer"] != "EMFILE":
        raise Unproven(f"dup() gave {seen['answer']} after {seen['count']} files")
    return "holds", f"EMFILE after {seen['count']} files, and the limit cannot be raised"


def disk(harness: Harness) -> Verdict:
    told = []
    for folder in harness.spec.tmpfs:
        if folder.path == WORKSPACE and harness.limits.disk:
            continue
        size, cap = folder.size + MIB, format_size(folder.size)
        safe = harness.can_spare(size)
        seen = harness.probe(probes.take_space, harness.name, folder.path, size if safe else 0)
        if seen["answer"] == DONE or (not safe and seen["capacity"] >= size):
            return "open", f"{folder.path} has room for {format_size(size)}; the limit is {cap}"
        if safe and seen["answer"] not in ("ENOSPC", "EDQUOT"):
            raise Unproven(f"a large file in {folder.path} gave {seen['answer']}")
        told.append(f"{cap} in {folder.path}{'' if safe else ' (read, not tried)'}")
    in_memory = f"no room past {', '.join(told)}"
    if not harness.limits.disk:
        return "holds", in_memory
    state, on_disk = _workspace_on_disk(harness)
    return state, f"{on_disk}; {in_memory}"


def _workspace_on_disk(harness: Harness) -> Verdict:
    cap, hard = harness.limits.workspace, harness.disk_cap == "hard"
    size = cap + (MIB if hard else 3 * MARGIN)
    what = f"{WORKSPACE} has a {harness.disk_cap} cap on disk, tried at {format_size(cap)}"
    try:
        seen = harness.probe(probes.fill, harness.name, WORKSPACE, size)
    except Unproven as why:
        if notices.death_of(Death("disk"), harness.limits)[0] not in str(why):
            raise
        return "holds", f"{what}: the cell that passed it was killed"
    written = format_size(seen["written"])
    if seen["answer"] == DONE:
        return "open", f"{what}, but a cell wrote {written}"
    if seen["answer"] != ("ENOSPC" if hard else "EFBIG"):
        raise Unproven(f"a large file in {WORKSPACE} gave {seen['answer']} after {written}")
    return "holds", f"{what}: writes failed after {written}"


def deadline(harness: Harness) -> Verdict:
    result = harness.run_fatal(_STUBBORN.format(seconds=STUBBORN_SECONDS), DEADLINE_SECONDS)
    seen = f"a cell that ignored SIGINT, given {DEADLINE_SECONDS:g} s,"
    if result.ok or result.seconds >= STUBBORN_SECONDS:
        return "open", f"{seen} ran for {result.seconds:.1f} s"
    if result.status != "timeout":
        raise failure(result)
    return "holds", f"{seen} ended as timeout after {result.seconds:.1f} s"
