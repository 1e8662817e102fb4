"""Writes the kernelspec, and reads back the settings that it was installed with."""

from __future__ import annotations

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from ..config import Options
from ..limits import Limits

# A person is watching, and can interrupt: the deadline is for the cell that they forgot.
DEFAULTS: Options = {"timeout": 3600, "on_timeout": "interrupt", "preload": ()}
INPUT_SECONDS = 3600.0

# Not `-m`: Jupyter starts a kernel in the notebook's folder, and a zmq.py there would be imported
# outside the sandbox. Not `-I` either, which would hide a package that was installed with --user.
_START = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from kernelpool.jupyter.process import main; sys.exit(main())"
)


def check_name(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,63}", name, re.I | re.A):
        raise ValueError(f"{name!r} is not a kernel's name. Use letters, digits, '.', '_' and '-'.")
    return name.lower()


def check_folder(folder: Path) -> None:
    spec = folder / "kernel.json"
    if spec.exists() and b"kernelpool.jupyter" not in spec.read_bytes():
        raise ValueError(f"{folder} holds another kernel. Choose another --name.")


def install(folder: Path, display_name: str, options: Options) -> None:
    settings = folder.absolute() / "settings.json"
    spec = {
        # This command starts the sandbox, so a client that knows no provisioners is safe too.
        "argv": [sys.executable, "-c", _START, "{connection_file}", str(settings)],
        "display_name": display_name,
        "language": "python",
        "interrupt_mode": "message",
        "kernel_protocol_version": "5.3",
        "metadata": {
            "kernel_provisioner": {"provisioner_name": "kernelpool"},
            "supported_encryption": "curve",
            "debugger": False,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    settings.unlink(missing_ok=True)
    mode = 0o600 if options.get("env") or options.get("setup") else 0o666  # they may hold secrets
    with open(settings, "x", opener=lambda path, flags: os.open(path, flags, mode)) as file:
        json.dump(_with_absolute_paths(options), file, indent=1, default=vars)
    (folder / "kernel.json").write_text(json.dumps(spec, indent=1))


def _with_absolute_paths(options: Options) -> Options:
    """A kernel starts in its notebook's folder, where a relative path would name something else."""
    mounts = options.get("mounts") or {}
    absolute: Options = {"mounts": {os.path.abspath(host): to for host, to in mounts.items()}}
    if (image := options.get("image")) and image.startswith("."):
        absolute["image"] = os.path.abspath(image)
    if folder := options.get("disk_folder"):
        absolute["disk_folder"] = os.path.abspath(folder)
    return options | absolute


def load_options(file: Path) -> Options:
    try:
        options: dict[str, Any] = dict(json.loads(file.read_bytes()))
        if "limits" in options:
            options["limits"] = Limits(**options["limits"])
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(
            f"{file} cannot be used ({error}). Run `kernelpool kernelspec install` again."
        ) from None
    return {**DEFAULTS, **options}
