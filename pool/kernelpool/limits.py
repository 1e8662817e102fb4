"""What one sandbox may use, and the fixed bounds on what enters or leaves it."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

KIB, MIB, GIB = 2**10, 2**20, 2**30

MAX_CODE_BYTES = 4 * MIB
MAX_FILES = 10_000
MAX_DISK_FILES = 250_000
MAX_PATH_BYTES = 1024
MAX_OUTPUTS = 10_000
MAX_CHILDREN = 32  # a sandbox's commands and further kernels, at once
MAX_CONTEXTS = 8
MAX_TUNNELS = 32  # a sandbox's tool calls and proxied connections, at once
TUNNELS_PER_SECOND = 200
MAX_TOOL_CALLS = 8  # of one lease, running at once
MAX_TOOL_REQUEST = MIB
MAX_TOOL_RESULT = 16 * MIB

#: What each error of a workspace that is too small says to raise.
MORE_ROOM = "limits.disk for a workspace on disk, or limits.workspace for one in memory"

_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?(?:b|bytes?)?", re.I | re.A)


def parse_size(name: str, size: int | str) -> int:
    """Bytes, from a number or from text such as `512m` or `1.5 GiB`. Units are binary."""
    if isinstance(size, int | float) and not isinstance(size, bool) and size % 1 == 0:
        return int(size)
    if isinstance(size, str) and len(size) < 40 and (match := _SIZE.fullmatch(size.strip())):
        power = " kmgt".index((match[2] or " ").lower())
        return int(float(match[1]) * (1 << 10 * power))
    raise ValueError(f"{name}={size!r} is not a size. Give bytes, or text such as '512m' or '2g'.")


def format_size(size: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{round(size / unit, 2):g} {name}"
    return f"{size} bytes"


def whole_number(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**31:
        raise ValueError(f"{name}={value!r} must be a whole number, {least} or more.")
    return value


def real_number(name: str, value: object, least: float) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"{name}={value!r} must be a number.")
    if not least <= value < math.inf:
        raise ValueError(f"{name}={value!r} must be a finite number, {least:g} or more.")
    return float(value)


def _size(name: str, value: int | str, least: int, most: int) -> int:
    size = parse_size(name, value)
    if size < least:
        raise ValueError(
            f"{name}={value!r} is {format_size(size)}; it must be at least {format_size(least)}. "
            "A number with no unit counts bytes."
        )
    if size > most:
        raise ValueError(f"{name}={value!r} must be at most {format_size(most)}.")
    return size


@dataclass(frozen=True, init=False)
class Limits:
    """What one sandbox may use.

    A size is a number of bytes, or text such as `"512m"`, `"512 MB"` or `"1.5GiB"`. Units are
    binary, as in Docker. Sizes read back as bytes.

    Args:
        memory: With no swap. Files in `/tmp` count, and those in `/workspace` unless `disk` is set.
        cpus: CPU time, in cores. It also sets the default sizes of process and thread pools.
        pids: Processes and threads.
        open_files: Open files of each process.
        workspace: The size of `/workspace` in memory. The default is a quarter of `memory`.
        tmp: The size of `/tmp`. The default is an eighth of `memory`. With `workspace`, it must fit
            in three quarters of `memory`.
        output: A cell's text. Past this, the head and the tail are kept.
        rich_output: A cell's images, HTML and JSON. Past this, whole items are dropped.
        egress: A sandbox's traffic with the pool's `allow_hosts`.
        disk: Puts `/workspace` on disk, outside `memory`, with this size. `workspace` then reads
            back as the same size.
    """

    memory: int
    cpus: float
    pids: int
    open_files: int
    workspace: int
    tmp: int
    output: int
    rich_output: int
    egress: int
    disk: int | None

    def __init__(
        self,
        memory: int | str = "1g",
        *,
        cpus: float = 1.0,
        pids: int = 128,
        open_files: int = 256,
        workspace: int | str | None = None,
        tmp: int | str | None = None,
        output: int | str = "1m",
        rich_output: int | str = "16m",
        egress: int | str = "1g",
        disk: int | str | None = None,
    ) -> None:
        memory = _size("memory", memory, 96 * MIB, 2**50)
        workspace = _size("workspace", memory // 4 if workspace is None else workspace, MIB, 2**50)
        disk = None if disk is None else _size("disk", disk, 16 * MIB, 2**43)
        tmp = _size("tmp", memory // 8 if tmp is None else tmp, MIB, 2**50)
        if disk and tmp > memory * 3 // 4:
            raise ValueError(
                f"tmp ({format_size(tmp)}) is held in memory, so it must fit in three quarters of "
                f"it ({format_size(memory)}). Raise memory, or lower tmp."
            )
        if not disk and workspace + tmp > memory * 3 // 4:
            raise ValueError(
                f"workspace ({format_size(workspace)}) and tmp ({format_size(tmp)}) are held in "
                f"memory, so together they must fit in three quarters of it "
                f"({format_size(memory)}). Raise memory, lower them, or set disk to have the "
                "workspace on disk."
            )
        values = {
            "memory": memory,
            "cpus": real_number("cpus", cpus, 0.01),
            "pids": whole_number("pids", pids, 16),
            "open_files": whole_number("open_files", open_files, 32),
            "workspace": disk or workspace,
            "tmp": tmp,
            "output": _size("output", output, 100, 256 * MIB),
            "rich_output": _size("rich_output", rich_output, 0, 256 * MIB),
            "egress": _size("egress", egress, KIB, 2**50),
            "disk": disk,
        }
        for name, value in values.items():
            object.__setattr__(self, name, value)


def max_files(limits: Limits) -> int:
    """How many files and folders /workspace may hold."""
    return min(max(limits.disk // 4096, MAX_FILES), MAX_DISK_FILES) if limits.disk else MAX_FILES
