"""The template's PID 1: it boots a kernel, runs no user's code, and sends the host a snapshot.

A copy goes on from the middle of `main`, as the supervisor of its own sandbox. The kernel that it
forks is already booted.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .. import frames, scratch, supervisor, warmup, worker
from ..config import Config, Order
from ..process import Launcher
from ..system import write_all
from . import Unsuitable, capture, heap, layout
from .identity import Identity
from .resources import Descriptors, Files, Libraries


def main(receive: Callable[[], Any]) -> NoReturn:
    order: Order = receive()
    to_host, errors = os.dup(1), os.dup(2)
    pieces: list[memoryview] = []
    try:
        report, pieces = _make(order, receive, private=[0, to_host, errors])
    except Unsuitable as error:
        report = {"reason": str(error)}
    except BaseException:
        _crash(errors)
    write_all(to_host, frames.encode(frames.DONE, body=frames.dump(report)))
    for piece in pieces:
        for at in range(0, len(piece), frames.CHUNK):
            write_all(
                to_host, frames.encode(frames.DATA, body=piece[at : at + frames.CHUNK].tobytes())
            )
    write_all(to_host, frames.encode(frames.CLOSE))
    os.read(0, 1)  # an engine may drop the last output of a container that has ended
    os._exit(0)


def _make(
    order: Order, receive: Callable[[], Any], private: list[int]
) -> tuple[dict[str, Any], list[memoryview]]:
    capture.check_platform()
    if not _starts_with("/proc/sys/kernel/random/boot_id", order["boot_id"]):
        raise Unsuitable("the engine runs its containers on another Linux kernel")
    if not _starts_with(order["path"], order["marker"]):
        raise Unsuitable("the engine has other files than the pool at the cache's path")

    link, acks, stdout, stderr = (os.memfd_create("placeholder") for _ in range(4))
    control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for number, placeholder in ((1, stdout), (2, stderr)):
        os.dup2(placeholder, number)
        os.close(placeholder)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    config = order["config"]
    named_folders = set(filter(os.path.isdir, os.environ.values()))  # such as HOME
    scratch.link_image_home()
    os.chdir(config["workspace"])
    heap.keep_large_blocks()
    with _recording_environment() as names:
        kernel = worker.boot(config, link, acks, control)
        if kernel.shell is None:
            raise Unsuitable("this version of ipykernel or IPython needs threads from its start")
        with contextlib.suppress(ImportError):  # or each sandbox would compile them
            for name in ("module_state", "namespace", "checkpoints"):
                importlib.import_module(f"..{name}", __package__)
        warmup.prepare(kernel.shell, order["preload"], required=False)

    files, libraries, identity = Files(order["folders"]), Libraries(), Identity(kernel.shell.kernel)
    descriptors = Descriptors([link, acks, control.fileno(), 1, 2], private)

    kernel_stderr = sys.stderr

    def run(real: Config, link: int, acks: int, control: socket.socket) -> None:
        descriptors.restore(link, acks, control.detach())
        sys.stderr = kernel_stderr
        files.restore()
        identity.renew()
        config.update(real)
        os.environ.update(real["env"])
        kernel.serve()

    heap.fill_holes()
    saved = capture.save(order["path"])
    if isinstance(saved, bytes):
        try:
            sys.stderr = open(2, "w", closefd=False)  # noqa: SIM115
            libraries.restore()
            identity.renew_environment(saved)
            supervisor.main(receive(), Launcher(capture.fork, run))
        finally:
            _crash(2)
    report = {
        "modules": [name for name in order["preload"] if name in sys.modules],
        "environment": sorted(names),
        "paths": sorted(_paths_in_use(config["workspace"], [*named_folders, *files.paths])),
    }
    return report, saved


def _starts_with(path: str, text: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(text)) == text.encode()


def _crash(fd: int) -> NoReturn:
    os.write(fd, traceback.format_exc().encode(errors="replace"))
    os._exit(1)


@contextlib.contextmanager
def _recording_environment() -> Iterator[set[str]]:
    """The names of the environment variables that Python code asks for."""
    names: set[str] = set()
    ordinary: Any = type(os.environ)

    class Recording(ordinary):  # type: ignore[misc]
        def __getitem__(self, name: str) -> Any:
            names.add(name)
            return super().__getitem__(name)

    os.environ.__class__ = Recording
    try:
        yield names
    finally:
        os.environ.__class__ = ordinary


def _paths_in_use(workspace: str, others: list[str]) -> set[str]:
    """Where a mount could have changed what was loaded."""
    libraries = {os.path.dirname(each.path) for each in layout.regions(os.getpid()) if each.is_file}
    # The workspace comes after the standard library in sys.path.
    packages = {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names
    shadows = {f"{workspace}/{name}" for name in packages}
    return {*sys.path, *libraries, *shadows, *others} - {"", workspace}
