"""Sends a new sandbox the guest package, and warms it until it has run a cell."""

from __future__ import annotations

import asyncio
import functools
import importlib.resources
import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from ..allowlist import Allowlist
from ..backends.base import Sandbox, Volume
from ..config import DEFAULT_PRELOAD, Settings
from ..errors import BackendError, SetupError
from ..kernel_image import guest
from ..kernel_image.guest.config import Config
from ..limits import MAX_OUTPUTS, MAX_PATH_BYTES, MAX_TUNNELS, Limits, format_size, max_files
from ..spec import PACKAGES, WORKSPACE, shared_memory
from ..text import one_line
from . import disk
from .connection import HEARTBEAT_SECONDS, Kernel
from .exchange import Exchange, Message, max_body
from .proxy import Proxy

START_SECONDS = 120
LEAST_SETUP_SECONDS = 10

# Old Pythons must be able to parse this, to say that they are too old.
_LOADER = """\
import sys
if sys.version_info < (3, 10): sys.exit("its Python is %d.%d" % sys.version_info[:2])
import importlib.machinery, json, os
def read(size):
    data = b""
    while len(data) < size: data += os.read(0, size - len(data)) or os._exit(0)
    return data
def receive(): return json.loads(read(int.from_bytes(read(4), "big")))
sources = receive()
class Guest:
    def find_spec(name, path=None, target=None):
        if name in sources:
            is_package = name in ("_kernelpool", "_kernelpool.snapshot")
            return importlib.machinery.ModuleSpec(name, Guest, is_package=is_package)
    def create_module(spec): pass
    def exec_module(m): exec(compile(sources[m.__name__], "<%s>" % m.__name__, "exec"), vars(m))
sys.meta_path.insert(0, Guest)
"""

_PYTHON = ("python", "-I", "-B", "-c")
COMMAND = (*_PYTHON, _LOADER + "from _kernelpool.supervisor import main; main(receive())")
TEMPLATE_COMMAND = (
    *_PYTHON,
    _LOADER + "from _kernelpool.snapshot.template import main; main(receive)",
)

_NEEDS = (
    "A sandbox needs Python 3.10 or later as `python`, with ipykernel 6.29 or later. "
    "Add them, or build on it with `kernelpool image build --base IMAGE`."
)


class CopyFailed(BackendError):
    """A copy of a snapshot did not get as far as to answer. A normal start may still work."""


def _sized_environment(limits: Limits) -> dict[str, str]:
    return {
        "KERNELPOOL_MEMORY_BYTES": str(limits.memory),  # for the image's `free`
        # joblib passes arrays to its workers as files, and by itself wants 2 GB of /dev/shm.
        "JOBLIB_TEMP_FOLDER": "/dev/shm" if shared_memory(limits) >= limits.tmp else "/tmp",
    }


def packet(value: object) -> bytes:
    data = json.dumps(value).encode()
    return len(data).to_bytes(4, "big") + data


def _sources(package: str, folder: Any) -> dict[str, str]:
    return {
        f"{package}.{file.name[:-3]}".removesuffix(".__init__"): file.read_text("utf-8")
        for file in folder.iterdir()
        if file.name.endswith(".py")
    }


@functools.cache
def guest_sources() -> dict[str, str]:
    return _sources("_kernelpool", importlib.resources.files(guest))


@functools.cache
def template_sources() -> dict[str, str]:
    """What the template of a snapshot needs besides."""
    return _sources("_kernelpool.snapshot", importlib.resources.files(guest) / "snapshot")


def guest_config(settings: Settings, remote: bool = False) -> Config:
    limits = settings.limits
    return Config(
        workspace=WORKSPACE,
        on_disk=bool(limits.disk),
        env=_sized_environment(limits) | dict(settings.env or {}),
        memory=limits.memory,
        threads=max(1, min(math.ceil(limits.cpus), limits.pids // 16)),
        output=limits.output,
        rich_output=limits.rich_output,
        max_outputs=MAX_OUTPUTS,
        max_files=max_files(limits),
        max_path=MAX_PATH_BYTES,
        max_body=max_body(limits),
        max_tunnels=min(MAX_TUNNELS, max(limits.open_files - 28, 1) // 2 + 1),
        proxy=bool(settings.allow_hosts),
        # A cell's own servers are reached directly, unless the host's loopback has been allowed.
        no_proxy="" if Allowlist(settings.allow_hosts).lists_loopback else "localhost,127.0.0.1",
        packages=PACKAGES if settings.allow_hosts else "",
        heartbeat=6 * HEARTBEAT_SECONDS if remote else 0,
    )


async def start_kernel(
    sandbox: Sandbox,
    settings: Settings,
    remote: bool,
    needed: asyncio.Event,
    loaded: Collection[str] | None = None,
    volume: Volume | None = None,
    inherited: bool = False,
) -> Kernel:
    """A kernel that is ready for a lease. Failing or cancelled, this leaves no sandbox.

    It warms with a low share of the CPU, unless and until somebody is waiting: `needed`.
    `loaded` is for a copy of a snapshot, which has the guest and these modules of the preload.
    `volume` is its workspace on disk, which is `inherited` if an earlier sandbox has used it.
    """
    kernel = Kernel(sandbox, settings.limits)
    waiting = asyncio.ensure_future(needed.wait())

    async def promote() -> None:
        await asyncio.wait([waiting])
        await sandbox.promote()

    promotion = asyncio.ensure_future(promote())
    try:
        sources = packet(guest_sources()) if loaded is None else b""
        sandbox.write(sources + packet(guest_config(settings, remote)))
        if remote:
            kernel.keep_alive()
        if settings.allow_hosts:
            allowlist, cap = Allowlist(settings.allow_hosts), settings.limits.egress
            proxy = Proxy(allowlist, cap, kernel.id, kernel.refusals)
            kernel.tunnels.services["proxy"] = proxy.serve
        if volume:
            disk.end_at_breach(kernel, volume)
        if loaded is None:
            await _preload(kernel, settings, inherited)
        else:
            await _check_copy(kernel)
            if not {*loaded}.issuperset(settings.preload or ()):
                await _preload(kernel, settings, inherited)
        if inherited and settings.setup:
            await disk.prepare(kernel, "set_aside")
        if loaded is None or settings.setup:
            await _set_up(kernel, settings)
        await _note_baseline(kernel, settings, is_copy=loaded is not None)
        if inherited and settings.setup:
            await disk.prepare(kernel, "put_back")
        if volume and not volume.hard:
            await disk.watch(kernel, volume, settings)
        kernel.refusals.clear()
        waiting.cancel()
        await promotion
    except BaseException:
        waiting.cancel()
        promotion.cancel()
        promotion.add_done_callback(lambda done: done.cancelled() or done.exception())
        await kernel.destroy()
        raise
    return kernel


async def set_environment(kernel: Kernel, env: Mapping[str, str], seconds: float) -> bool:
    """Add a lease's environment variables to a sandbox that is ready. False if it failed."""
    kernel.call("environment", json.dumps(dict(env)).encode())  # for what the supervisor starts
    request = Message("kernelpool_request", {"op": "environment", "env": dict(env)})
    reply = (await kernel.ask(request, seconds)).reply
    return reply is not None and reply.get("status") == "ok"


async def _check_copy(kernel: Kernel) -> None:
    exchange = await kernel.ask(Message.execute("0", silent=True), START_SECONDS)
    if exchange.reply is None or exchange.reply.get("status") != "ok":
        raise _copy_failure(kernel, exchange)


def _copy_failure(kernel: Kernel, exchange: Exchange) -> CopyFailed:
    why = "it did not answer"
    if kernel.died.done():
        death = kernel.died.result()
        why = _last_words(exchange) or death.detail or f"{death.cause}, status {death.status}"
    return CopyFailed(f"a copy did not start ({why})")


def _last_words(exchange: Exchange) -> str:
    return one_line(exchange.transcript.printed("stderr").strip().rpartition("\n")[2])


async def _preload(kernel: Kernel, settings: Settings, inherited: bool) -> None:
    required = settings.preload is not None
    modules = list(DEFAULT_PRELOAD if settings.preload is None else settings.preload)
    arguments = {"preload": modules, "required": required, "inherited": inherited}
    request = Message("kernelpool_request", {"op": "prepare", **arguments})
    exchange = await kernel.ask(request, START_SECONDS)
    if error := exchange.transcript.error():
        raise SetupError(
            f"preload failed: {one_line(f'{error.name}: {error.value}')}. Take it out of preload, "
            "or add the package with `kernelpool image build --with PACKAGE`."
        )
    if exchange.reply is None:
        raise _failure(kernel, settings, exchange)


def _failure(kernel: Kernel, settings: Settings, exchange: Exchange) -> BackendError:
    if not kernel.died.done():
        return BackendError(
            f"A sandbox was not ready within {START_SECONDS} s. "
            "Check the engine's load, raise limits.cpus, or preload less."
        )
    death = kernel.died.result()
    if death.cause in ("oom", "host_oom"):
        limit = format_size(settings.limits.memory)
        whose = f"its {limit} limit" if death.cause == "oom" else "the host's memory"
        return SetupError(
            f"A sandbox used up {whose} while it started. Give it more memory, or set preload=()."
        )
    if death.cause == "engine":
        return BackendError("The engine went away while a sandbox started. Check that it runs.")
    if death.cause == "evicted":
        return BackendError(f"A sandbox ended while it started: {death.detail}.")
    why = _last_words(exchange) or death.detail or f"it ended with status {death.status}"
    image = f"The image {settings.image!r}" if settings.image else "The default image"
    return BackendError(f"{image} cannot run a kernel: {why}. {_NEEDS}")


async def _note_baseline(kernel: Kernel, settings: Settings, is_copy: bool) -> None:
    """Checkpoints hold only what changes in modules after this, and so none of the settings."""
    exchange = await kernel.ask(Message("kernelpool_request", {"op": "baseline"}), START_SECONDS)
    if exchange.reply is None:
        # This reads far more of a copy's memory than its first cell, so damage may show only here.
        raise _copy_failure(kernel, exchange) if is_copy else _failure(kernel, settings, exchange)


async def _set_up(kernel: Kernel, settings: Settings) -> None:
    seconds = max(settings.timeout, LEAST_SETUP_SECONDS) if settings.setup else START_SECONDS
    exchange = await kernel.ask(Message.execute(settings.setup or "0", silent=True), seconds)
    if exchange.reply is not None and exchange.reply.get("status") == "ok":
        return
    if not settings.setup or (kernel.died.done() and kernel.died.result().cause == "engine"):
        raise _failure(kernel, settings, exchange)
    if error := exchange.transcript.error():
        why = one_line(f"{error.name}: {error.value}")
    elif not kernel.died.done():
        why = f"it ran for more than {seconds:g} s (it gets `timeout`, and at least 10 s)"
    elif kernel.died.result().cause == "oom":
        why = f"it went over the {format_size(settings.limits.memory)} memory limit"
    else:
        why = "it ended the kernel"
    raise SetupError(f"The setup code failed: {why}. Fix `setup`; it runs in each new sandbox.")
