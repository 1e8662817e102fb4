"""Never run on the host: its source is sent to the kernel, and run there in a namespace of its own.

Each function returns a number from 0 to 255.
"""

import contextlib
import os
import signal
import subprocess
import sys
import types

_STATE = "_kernelpool_e2b"


def run(argv: list[str], variables: dict[str, str], folder: str) -> int:
    """The command writes straight to the kernel's own pipes, and so under the cap on output."""
    if argv[0] == "/bin/bash" and not os.path.exists(argv[0]):
        argv[0] = "/bin/sh"
    try:
        child = subprocess.Popen(
            argv,
            env=os.environ | variables,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        os.write(2, f"{error}\n".encode(errors="replace"))
        return 127 if isinstance(error, FileNotFoundError) else 126
    try:
        status = child.wait()
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)
        status = child.wait()
    return 128 - status if status < 0 else status


def set_variables(lasting: dict[str, str], for_one_cell: dict[str, str]) -> int:
    """This also takes back those of the cell before."""
    state = vars(sys.modules.setdefault(_STATE, types.ModuleType(_STATE)))
    for name, value in state.pop("hidden", {}).items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    os.environ.update(lasting)
    state["hidden"] = {name: os.environ.get(name) for name in for_one_cell}
    os.environ.update(for_one_cell)
    return 0


def rename(source: str, destination: str) -> int:
    """Returns an errno, or 0."""
    try:
        os.lstat(source)
        os.makedirs(os.path.dirname(destination), exist_ok=True)
        os.rename(source, destination)
    except OSError as error:
        return error.errno or 5
    return 0
