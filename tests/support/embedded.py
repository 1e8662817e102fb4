"""What the embedded backend has on this machine, found without asking the backend."""

import subprocess
from contextlib import suppress
from pathlib import Path


def traces(sandbox_id):
    """Every process, cgroup, mount and state folder that bears a sandbox's id."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            described = (process / "cmdline").read_bytes() + (process / "cgroup").read_bytes()
            if f"kernelpool-{sandbox_id}".encode() in described:
                found.append(f"process {process.name}")
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    found += [f"mount {line.split()[4]}" for line in mounts if sandbox_id in line]
    search = ["find", "/sys/fs/cgroup", "/run", "-name", f"*{sandbox_id}*", "-prune"]
    return found + subprocess.run(search, capture_output=True, text=True).stdout.split()
