"""Checks whether a pool with the user's settings can run on this host. It builds no image."""

from __future__ import annotations

import asyncio
import logging
import os
import platform
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Literal

from .backends import create_backend
from .backends.base import Engine, Inspectable
from .backends.choice import FoundBackend
from .config import Options, Settings
from .errors import BackendError, KernelPoolError
from .groups import DEFAULT_PROFILE
from .limits import format_size
from .pool.profile_pool import ProfilePool
from .sync import Pool
from .sync.pool import local_pool
from .tasks import log
from .text import count, one_line

State = Literal["ok", "warning", "failed", "skipped"]

# The usual preload says nothing more about the host, and takes several times as long.
_QUICK: Options = {"warm": 1, "preload": ()}


@dataclass(frozen=True)
class Check:
    name: str
    state: State
    detail: str  # unless it is ok, with the fix


@dataclass
class Diagnosis:
    facts: dict[str, str]  # for a bug report
    checks: list[Check] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(check.state != "failed" for check in self.checks)

    def add(self, name: str, state: State, detail: str) -> None:
        check = Check(name, state, one_line(detail, 2000))
        if check not in self.checks:  # the engine is inspected twice, and warns each time
            self.checks.append(check)

    def describe(self, engine: Engine) -> None:
        self.facts |= {name: one_line(value) for name, value in engine.facts.items()}
        self.facts["resources"] = f"{count(engine.cpus, 'CPU')}, {format_size(engine.memory)}"

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        try:
            yield
        except (KernelPoolError, OSError) as error:
            self.add(name, "failed", str(error))


class _Warnings(logging.Handler):
    def __init__(self, diagnosis: Diagnosis) -> None:
        super().__init__(logging.WARNING)
        self._diagnosis = diagnosis

    def emit(self, record: logging.LogRecord) -> None:
        self._diagnosis.add("log", "warning", record.getMessage())


def diagnose(options: Options) -> Diagnosis:
    found = Diagnosis(_own_facts(options))
    log.addHandler(warnings := _Warnings(found))
    try:
        can_start = False
        with found.checking("engine"):
            can_start = asyncio.run(_inspect(Settings(**options), found))
        if can_start:
            with found.checking("sandbox"):
                _try_sandbox(options, found)
        else:
            found.add("sandbox", "skipped", "None was started. Run this again after the above.")
    finally:
        log.removeHandler(warnings)
    return found


def _own_facts(options: Options) -> dict[str, str]:
    system = f"{platform.system()} {platform.release()}, {platform.machine()}"
    with suppress(OSError):
        system = f"{platform.freedesktop_os_release()['PRETTY_NAME']}, {system}"
    return {
        "kernelpool": version("kernelpool"),
        "python": f"{platform.python_implementation()} {platform.python_version()}",
        "system": system,
        "user": "root" if sys.platform != "win32" and os.geteuid() == 0 else "not root",
        # Only their names, as a value may be a secret.
        "settings given": ", ".join(sorted(options)) or "none",
    }


async def _inspect(settings: Settings, found: Diagnosis) -> bool:
    """Whether a sandbox should start, with no build or pull before it."""
    backend = create_backend(settings.backend)
    try:
        spec = ProfilePool(DEFAULT_PROFILE, settings, backend).spec
        chosen = await backend.find() if isinstance(backend, FoundBackend) else backend
        if not isinstance(chosen, Inspectable):
            return True  # a cluster shows what it can do only in a pod
        engine = await chosen.inspect(spec)
        found.describe(engine)
        found.add("engine", "ok", engine.facts["engine"])
        with found.checking("restrictions"):
            chosen.check_restrictions()
            if spec.waive:
                found.add("restrictions", "warning", f"Waived: {', '.join(sorted(spec.waive))}.")
            else:
                found.add("restrictions", "ok", "The engine can apply them all.")
        if spec.limits.memory > engine.memory:
            sizes = f"{format_size(spec.limits.memory)}, and the engine has only "
            fix = "Lower --memory, or give the engine's machine more."
            found.add(
                "memory", "warning", f"A sandbox may use {sizes}{format_size(engine.memory)}. {fix}"
            )
        with found.checking("image"):
            if await chosen.has_image():
                found.add("image", "ok", f"{spec.image or 'The default image'} is here.")
                return found.ok
            step = f"`{engine.name} pull {spec.image}`" if spec.image else _build_step(settings)
            found.add("image", "warning", f"Not here yet. The first pool gets it, or run {step}.")
        return False
    finally:
        await backend.close()


def _build_step(settings: Settings) -> str:
    flag = "" if settings.backend == "auto" else f" --backend {settings.backend}"
    return f"`kernelpool image build{flag}`"


def _try_sandbox(options: Options, found: Diagnosis) -> None:
    began = time.monotonic()
    with Pool(**options | _QUICK) as pool:
        local = local_pool(pool)
        local.stop_refilling()
        found.describe(local.engine)
        found.facts["snapshot"] = one_line(pool.stats().snapshot)
        result = pool.run("import platform; print(platform.python_version(), platform.machine())")
    if not result.ok:
        raise BackendError(f"A sandbox started, and its first cell failed: {result.to_text()}")
    found.facts["sandbox's python"] = one_line(result.stdout)
    found.add("sandbox", "ok", f"Started one and ran a cell in {time.monotonic() - began:.1f} s.")
