"""What the embedded backend has on this machine, found without asking the backend."""

import secrets
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from kernelpool.backends.oci import state


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])


def shim_of(sandbox_id, folder="/run/kernelpool"):
    """The pid of a sandbox's shim, which is the parent of its first process."""
    return parent_of(int(Path(folder, f"kernelpool-{sandbox_id}/pid").read_text()))


def is_running(pid):
    with suppress(OSError):
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())  # a zombie has none
    return False


def traces(sandbox_id):
    """Every process, cgroup, mount and state folder that bears a sandbox's id, or its start."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            described = (process / "cmdline").read_bytes() + (process / "cgroup").read_bytes()
            is_shim = (process / "comm").read_bytes().startswith(f"kp-{sandbox_id[:12]}".encode())
            if is_shim or f"kernelpool-{sandbox_id}".encode() in described:
                found.append(f"process {process.name}")
    mounts = Path("/proc/self/mountinfo").read_text().splitlines()
    found += [f"mount {line.split()[4]}" for line in mounts if sandbox_id in line]
    search = ["find", "/sys/fs/cgroup", "/run", "-name", f"*{sandbox_id}*", "-prune"]
    return found + subprocess.run(search, capture_output=True, text=True).stdout.split()


@contextmanager
def watching():
    """Gives a function that lists the traces of the sandboxes made inside the block."""
    start = secrets.token_hex(4)
    with mock.patch.object(state, "new_name", lambda: state.PREFIX + start + secrets.token_hex(6)):
        yield lambda: traces(start)
