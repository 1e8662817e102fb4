"""The environment variables of every kernel and command."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from . import scratch, sizing
from .config import Config

MATPLOTLIB_FOLDER = "/tmp/.matplotlib"


def prepare(config: Config) -> None:
    """It may be called again, as it is in a copy of a snapshot."""
    scratch.move_home()
    sizing.set_cpu_count(config["threads"])
    os.environ.update(
        MPLCONFIGDIR=MATPLOTLIB_FOLDER,
        IPYTHONDIR="/tmp/.ipython",
        XDG_CACHE_HOME="/tmp/.cache",
        PYTHONUNBUFFERED="1",  # so a child's output is not lost with the child
        PYTHONDONTWRITEBYTECODE="1",
        PIP_RETRIES="0",
        PIP_DISABLE_PIP_VERSION_CHECK="1",
    )
    os.environ.setdefault("PAGER", "cat")
    if folder := config["packages"]:
        # pip's user scheme: it counts what the image has as installed, and leaves that alone.
        path = os.environ.get("PATH", os.defpath).removesuffix(f":{folder}/bin")
        os.environ.update(
            PYTHONUSERBASE=folder,
            PATH=f"{path}:{folder}/bin",
            PIP_USER="1",
            PIP_BREAK_SYSTEM_PACKAGES="1",
            PIP_NO_CACHE_DIR="1",
            PIP_PROGRESS_BAR="off",
        )
    os.environ.update(config["env"])


@contextlib.contextmanager
def for_one_cell(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
