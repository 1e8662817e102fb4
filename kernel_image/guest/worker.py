"""The start of the kernel's process: its environment, and the choice of direct or ZMQ kernel."""

from __future__ import annotations

import gc
import importlib
import os
import re
import shutil
import socket
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from . import scratch, sizing
from .config import Config
from .system import unbuffer_c_stdout

#: The versions of ipykernel that `direct_kernel` was checked against. Any other gets `zmq_kernel`.
DIRECT_VERSIONS = frozenset({(6, 29), (6, 30), (6, 31), (7, 0), (7, 1), (7, 2), (7, 3), (7, 4)})


class Booted(NamedTuple):
    shell: Any  # None if it is built only as the kernel starts to serve
    serve: Callable[[], None]


def _prepare_environment(config: Config) -> None:
    os.chdir(config["workspace"])
    # matplotlib ignores a folder that it cannot write to, and the font cache with it.
    seed, folder = os.environ.get("MPLCONFIGDIR"), "/tmp/.matplotlib"
    if seed and os.path.isdir(seed):
        shutil.copytree(seed, folder, copy_function=shutil.copyfile)
        os.chmod(folder, 0o700)
    scratch.move_home()
    sizing.set_cpu_count(config["threads"])
    os.environ.update(
        MPLCONFIGDIR=folder,
        MPLBACKEND="module://matplotlib_inline.backend_inline",
        IPYTHONDIR="/tmp/.ipython",
        XDG_CACHE_HOME="/tmp/.cache",
        PYTHONUNBUFFERED="1",  # so a child's output is not lost with the child
        PYTHONDONTWRITEBYTECODE="1",
        PIP_RETRIES="0",
        PIP_DISABLE_PIP_VERSION_CHECK="1",
    )
    if config["packages"]:
        _prepare_packages(config["packages"])
    os.environ.update(config["env"])
    unbuffer_c_stdout()
    sys.argv = ["ipykernel"]


def _prepare_packages(folder: str) -> None:
    """pip's user scheme: it counts what the image has as installed, and leaves that alone."""
    import sysconfig

    os.environ.update(
        PYTHONUSERBASE=folder,
        PATH=f"{os.environ.get('PATH', os.defpath)}:{folder}/bin",
        PIP_USER="1",
        PIP_BREAK_SYSTEM_PACKAGES="1",
        PIP_NO_CACHE_DIR="1",
        PIP_PROGRESS_BAR="off",
    )
    site = sysconfig.get_path("purelib", "posix_user", {"userbase": folder})
    os.makedirs(site)
    others = (i for i, path in enumerate(sys.path) if path.endswith("-packages"))
    sys.path.insert(next(others, len(sys.path)), site)


def _require_ipykernel() -> tuple[int, ...]:
    try:
        from ipykernel._version import __version__
    except ModuleNotFoundError as error:
        problem = f"it has no {error.name}"
    else:
        version = tuple(map(int, re.findall(r"\d+", __version__)[:2]))
        if version >= (6, 29):
            return version
        problem = f"its ipykernel is {__version__}"
    os.write(2, f"{problem}\n".encode())
    os._exit(1)


def boot(config: Config, fd: int, acks: int, control: socket.socket) -> Booted:
    """All of a start that a snapshot can hold: it makes no thread and no event loop."""
    gc.disable()  # the imports make little garbage; the first request turns it back on
    _prepare_environment(config)
    version = _require_ipykernel()
    # No debugger can reach a sandbox, and where debugpy is installed ipykernel would load it.
    sys.modules["debugpy"] = None  # type: ignore[assignment]

    from .link import Link

    link = Link(config, fd, acks, control)
    if version in DIRECT_VERSIONS and importlib.import_module("IPython").version_info[0] in (8, 9):
        from . import direct_kernel

        kernel = direct_kernel.build(link)
        return Booted(kernel.shell, lambda: direct_kernel.serve(kernel))
    from . import zmq_kernel

    return Booted(None, lambda: zmq_kernel.serve(link))
