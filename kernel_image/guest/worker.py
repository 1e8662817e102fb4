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

from . import environment
from .config import Config
from .system import unbuffer_c_stdout

#: The versions of ipykernel that `direct_kernel` was checked against. Any other gets `zmq_kernel`.
DIRECT_VERSIONS = frozenset({(6, 29), (6, 30), (6, 31), (7, 0), (7, 1), (7, 2), (7, 3), (7, 4)})


class Booted(NamedTuple):
    shell: Any  # None if it is built only as the kernel starts to serve
    serve: Callable[[], None]


def _prepare_environment(config: Config) -> None:
    # matplotlib ignores a folder that it cannot write to, and the font cache with it.
    seed, folder = os.environ.get("MPLCONFIGDIR"), environment.MATPLOTLIB_FOLDER
    if seed and os.path.isdir(seed) and not os.path.exists(folder):
        shutil.copytree(seed, folder, copy_function=shutil.copyfile)
        os.chmod(folder, 0o700)
    os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    environment.prepare(config)
    if config["packages"]:
        _prepare_packages(config["packages"])
    unbuffer_c_stdout()
    sys.argv = ["ipykernel"]


def _prepare_packages(folder: str) -> None:
    import sysconfig

    site = sysconfig.get_path("purelib", "posix_user", {"userbase": folder})
    os.makedirs(site, exist_ok=True)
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
